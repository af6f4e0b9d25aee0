"""Find and compare the final answers of math problems, for the `math` reward and for the check of a task set.

In the order of use: `reference` reads the task's answer, `extraction` and `statements` find the response's, `notation`,
`quantities` and `structure` parse both, and `comparison` and `echoes` decide. `pool` runs `evaluator` in other
processes, for whatever is not a plain number.
"""
