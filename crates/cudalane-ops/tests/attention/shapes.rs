// Batch, heads, queries, keys and dimension. Between them these reach every kernel on an H100, with
// and without a split of the keys, which a unit test of the plan checks.
[
    [30, 40, 3, 5, 11],
    [2, 3, 5, 61, 200],
    [1, 2, 3, 1500, 72],
    [6, 50, 13, 70, 40],
    [2, 10, 14, 1500, 140],
    [6, 50, 29, 70, 100],
    [1, 4, 51, 2918, 20],
    [6, 40, 29, 70, 132],
    [1, 1, 500, 1000, 136],
    [4, 33, 120, 130, 36],
    [1, 4, 1021, 1021, 8],
]
