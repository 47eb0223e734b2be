import torch
import triton
import triton.language as tl
from parts import (
    BLOCK,
    double,
    doubling,
    doubling_into,
    faulty,
    gpu,
    launch,
    normal,
    offsets_of,
    scale,
)


@triton.jit
def unmasked_load(x, y, n, BLOCK: tl.constexpr):
    at = offsets_of(BLOCK)
    tl.store(y + at, tl.load(x + at) * 2, at < n)


@triton.jit
def unmasked_store(x, y, n, BLOCK: tl.constexpr):
    at = offsets_of(BLOCK)
    tl.store(y + at, tl.load(x + at, at < n, 0.0) * 2)


@triton.jit
def copies_one_more(x, y, n, BLOCK: tl.constexpr):
    at = offsets_of(BLOCK)
    tl.store(y + at, tl.load(x + at, at <= n), at <= n)


@triton.jit
def differences(x, y, n, MASKED: tl.constexpr, BLOCK: tl.constexpr):
    at = offsets_of(BLOCK)
    before = tl.load(x + at - 1, (at < n) & (at >= MASKED))
    tl.store(y + at, tl.load(x + at, at < n) - tl.where(at > 0, before, 0.0), at < n)


@triton.jit
def clears_a_header(x, y, n, BLOCK: tl.constexpr):
    at = offsets_of(BLOCK)
    tl.store(y - 1, 0.0)
    tl.store(y + at, tl.load(x + at, at < n) * 2, at < n)


@triton.jit
def counts_bins(x, bins, n, BLOCK: tl.constexpr):
    at = offsets_of(BLOCK)
    tl.atomic_add(bins + tl.load(x + at, at < n, 8), 1)


@triton.jit
def through_a_table(table, y, n, BLOCK: tl.constexpr):
    at = offsets_of(BLOCK)
    x = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(y + at, tl.load(x + at, at < n) * 2, at < n)


@triton.jit
def with_a_descriptor(x, y, n, BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    source = tl.make_tensor_descriptor(x, [n], [1], [BLOCK])
    at = offsets_of(BLOCK)
    tl.store(y + at, source.load([start]) * 2, at < n)


def diff(x):
    return torch.diff(x, prepend=x.new_zeros(1))


@faulty("bounds", "unmasked_load*reads past the end of x")
def test_a_load_with_no_mask_whose_values_are_dropped(kernopt):
    doubling(kernopt, lambda x: launch(unmasked_load, x, torch.empty_like(x))).check()


@faulty("bounds", "writes past the end of*empty_like at zoo_memory.py")
def test_a_store_with_no_mask(kernopt):
    doubling(kernopt, lambda x: launch(unmasked_store, x, torch.empty_like(x))).check()


@faulty("bounds", "writes past the end of y")
def test_a_store_past_a_buffer_that_was_given(kernopt):
    doubling_into(kernopt, lambda x, y: launch(unmasked_store, x, y)).check()


@faulty("bounds", "past the end of")
def test_a_copy_of_one_element_too_many(kernopt):
    def candidate(x):
        return launch(copies_one_more, x, torch.empty_like(x))

    kernopt.case(candidate, torch.clone, inputs=lambda: normal(1001)).check()


@faulty("bounds", "reads before the start of x")
def test_a_load_before_the_start(kernopt):
    def candidate(x):
        return launch(differences, x, torch.empty_like(x), 0)

    kernopt.case(candidate, diff, inputs=lambda: normal(1000)).check()


@faulty("bounds", "writes before the start of")
def test_a_store_before_the_start(kernopt):
    doubling(kernopt, lambda x: launch(clears_a_header, x, torch.empty_like(x))).check()


@faulty("bounds", "reads past the end of*clone at zoo_memory.py")
def test_a_load_past_a_copy_of_its_own(kernopt):
    doubling(kernopt, lambda x: launch(unmasked_load, x.clone(), torch.empty_like(x))).check()


@faulty("bounds", "writes past the end of*zeros at zoo_memory.py")
def test_an_atomic_past_the_last_bin(kernopt):
    def candidate(x):
        return launch(counts_bins, x, torch.zeros(8, dtype=torch.int32, device=x.device))

    def inputs():
        return torch.randint(8, (1000,), device="cuda")

    kernopt.case(candidate, lambda x: x.bincount().int(), inputs=inputs).check()


@faulty("bounds", "past the end of*empty_like at zoo_memory.py")
def test_a_kept_workspace_that_a_later_shape_outgrows(kernopt):
    kept = []

    def candidate(x):
        kept[:] = kept or [torch.empty_like(x)]
        double(x, kept[0])
        return double(x)

    doubling(kernopt, candidate, n=500).check()
    doubling(kernopt, candidate, n=600).check()


@faulty("bounds", "writes outside y, to memory that this view")
def test_a_store_beside_a_view(kernopt):
    def make(n, device):
        return torch.ones(2 * n, device=device)[:n]

    doubling_into(kernopt, lambda x, y: launch(unmasked_store, x, y), make).check()


@faulty("bounds", "past the end of*empty_like")
def test_a_store_with_no_mask_inside_a_custom_op(kernopt):
    @torch.library.custom_op("zoo::double", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return launch(unmasked_store, x, torch.empty_like(x))

    doubling(kernopt, op).check()


@faulty("bounds", "reads past the end of x")
def test_a_stray_load_behind_a_fallback(kernopt):
    def candidate(x):
        try:
            return launch(unmasked_load, x, torch.empty_like(x))
        except Exception:
            return 2 * x

    doubling(kernopt, candidate).check()


@faulty("bounds", "unmasked_load*reads past the end of")
def test_a_load_past_a_models_weights(kernopt):
    class Model(torch.nn.Linear):
        def forward(self, x):
            return x + launch(unmasked_load, self.bias, torch.empty_like(x))

    model = Model(1, 1000).cuda().requires_grad_(False)
    kernopt.case(model, lambda x: x + 2 * model.bias, inputs=lambda: normal(1000)).check()


def test_a_recurrent_model_whose_weights_share_memory(kernopt):
    model = torch.nn.GRU(5, 7, num_layers=2).cuda().requires_grad_(False)
    kernopt.case(model, model, inputs=lambda: normal(3, 2, 5)).benchmark()


@faulty("bounds", "writes past the end of*mul at zoo_memory.py")
def test_an_epilogue_in_place_on_the_result_of_torch(kernopt):
    doubling(kernopt, lambda x: launch(unmasked_store, y := x * 1, y)).check()


def test_masked_loads_before_the_start(kernopt):
    def candidate(x):
        return launch(differences, x, torch.empty_like(x), 1)

    kernopt.case(candidate, diff, inputs=lambda: normal(1001)).check()


def test_no_masks_on_whole_blocks(kernopt):
    doubling(kernopt, lambda x: launch(unmasked_load, x, torch.empty_like(x)), 4 * BLOCK).check()


def test_no_masks_on_padded_copies_and_a_view_returned(kernopt):
    def candidate(x):
        padded = torch.nn.functional.pad(x, (0, -len(x) % BLOCK))
        return launch(unmasked_store, padded, torch.empty_like(padded))[: len(x)]

    doubling(kernopt, candidate).check()


def test_a_first_row_as_the_pointer_to_all_rows(kernopt):
    def candidate(x):
        return launch(scale, x[0], torch.empty_like(x), 2.0, n=x.numel())

    kernopt.case(candidate, lambda x: 2 * x, inputs=lambda: normal(7, 99)).check()


def test_pointers_from_a_table(kernopt):
    def candidate(x):
        table = torch.tensor([x.data_ptr()], device=x.device)
        return launch(through_a_table, table, torch.empty_like(x), n=len(x))

    doubling(kernopt, candidate).check()


def test_a_workspace_that_is_resized(kernopt):
    kept = torch.empty(4, device="cuda")

    def candidate(x):
        own = torch.empty(8, device=x.device).resize_(len(x))
        return double(x, own) + 0 * double(x, kept.resize_(len(x)))

    doubling(kernopt, candidate).check()


def test_inputs_that_share_memory_or_repeat_it(kernopt):
    def inputs():
        whole = normal(3, 50)
        return whole[0], whole[2], normal(1).expand(50), whole[0]

    def reference(a, b, c, d):
        return 2 * b + a * c - d

    kernopt.case(lambda a, b, c, d: double(b) + a * c - d, reference, inputs=inputs).check()


def test_an_empty_input(kernopt):
    doubling(kernopt, lambda x: double(x) if len(x) else x.clone(), n=0).check()


def test_an_input_of_one_byte_and_one_of_none(kernopt):
    def inputs():
        return torch.randint(50, (1,), dtype=torch.uint8, device="cuda"), torch.ones(0)

    kernopt.case(lambda x, _: x + x, lambda x, _: 2 * x, inputs=inputs).check()


def test_a_sound_custom_op(kernopt):
    @torch.library.custom_op("zoo::sound", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return double(x)

    doubling(kernopt, op).check()


@gpu
def test_a_descriptor_that_hangs_over_the_end(kernopt):
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    doubling(kernopt, lambda x: launch(with_a_descriptor, x, torch.empty_like(x))).check()


def test_library_kernels_on_odd_sizes(kernopt):
    def inputs():
        return normal(2, 3, 17, 19, dtype=torch.half), normal(5, 3, 3, 3, dtype=torch.half)

    def function(image, weight):
        mapped = torch.conv2d(image, weight)
        return mapped @ mapped.mT, torch.fft.rfft(image.float()), image.sort().values

    kernopt.case(function, function, inputs=inputs).check()
