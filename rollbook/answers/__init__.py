"""Find and compare the final answers of math problems, for the `math` reward and for the check of a task set.

In the order of use: `reference` reads the task's answer, `extraction` and `statements` find the response's, `notation`,
`quantities` and `structure` parse both, and `comparison` decides. Whatever is not a plain number goes to `pool`, whose
processes parse it with `expressions` and compute it with `evaluator`.
"""
