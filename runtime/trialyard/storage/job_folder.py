"""The names in a submitted job's folder on the head. The client sends them, and its driver reads them."""

EXPERIMENT = "experiment"
"""Of a sweep. The client has stored it, so that even the first driver only has to resume it."""
WORK, SCRIPT = "work", "script.json"
"""Of a script: the copy of its folder that it runs in, and how to start it there."""
TERMINAL = "terminal.log"
"""The standard output and error of the job's drivers."""
RESUMES = "resumes"
"""A folder for each `resume` that no driver has carried out yet. It may hold the two names below."""
RETRY_FAILED, NEW_CODE = "retry-failed", "new-code"

JOB_VARIABLE = "TRIALYARD_JOB"
"""In a submitted script, the id of its job."""
