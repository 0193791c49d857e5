"""Runs trials that each need a license: only where the licenses are, and never more than there are."""

import itertools
import tempfile
import time

from harness import is_smoke_test, publish, require, require_completed

import trialyard as ty


def hold_license(config):
    began = time.time()
    time.sleep(0.5)
    return {"began": began, "ended": time.time(), "node": ty.get_context().node_name}


def most_at_once(reports):
    changes = sorted([(r["began"], 1) for r in reports] + [(r["ended"], -1) for r in reports])
    return max(itertools.accumulate(change for _, change in changes))


def refusal(resources):
    try:
        ty.validate(resources)
    except ty.InfeasibleError as error:
        return str(error)
    return ""


def main():
    count = 8 if is_smoke_test(__doc__) else 100
    licenses = int(ty.cluster_resources().get("license", 0))
    holders = {node["name"] for node in ty.nodes() if "license" in node["total"]}
    require("'license'" in refusal({"licence": 1}), "a misspelt resource was not refused with its name")
    require(refusal({"license": licenses + 1}), "more licenses than there are were not refused")
    with tempfile.TemporaryDirectory() as storage:
        results = ty.run(hold_license, num_samples=count, resources={"license": 1}, storage_path=storage)
        require_completed(results)
        reports = [trial.metrics for trial in results.trials]
    peak, nodes = most_at_once(reports), {report["node"] for report in reports}
    publish({"trials": len(reports), "licenses": licenses, "most_at_once": peak, "nodes": sorted(nodes)})
    require(nodes <= holders, f"trials ran on {nodes - holders}, which have no license")
    require(peak <= licenses, f"{peak} trials held {licenses} licenses")
    require(ty.available_resources().get("license") == licenses, "a license was not given back")


if __name__ == "__main__":
    main()
