"""The scheduling core. Events go in, with the time as a value, and decisions come out. It does no I/O.

Start at `core.py`. `ledger.py` and `job_table.py` hold the state, and `planner.py` runs one scheduling pass
over it. A pass takes requests from `pending.py` in order and places them with `placement.py`. When one does
not fit, `rights.py` says what it may take from others, and `preemption.py` finds the cheapest plan.
Last, `growth.py` lets elastic leases grow into what is left.
"""
