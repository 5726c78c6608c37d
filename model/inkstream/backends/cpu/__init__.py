"""The tuned CPU back end: integer products in numba, run by a team of threads without the GIL.

`build` packs the weights and turns the inference pass into a table of instructions, once. For each
step, `backend` fills in the inputs and `tasks` runs the table. Every sum is either exact or in a
fixed order, so a row's results depend neither on the other rows nor on the number of threads.
"""
