benchmarks: [{size: 16777216}]
