"""The problems of SOL-ExecBench and FlashInfer-Bench: a definition and its workloads."""
