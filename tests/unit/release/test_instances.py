import csv

import pytest

from trialyard.release.instances import size_of


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("m7a.4xlarge", (16, 0)),
        ("t3.micro", (2, 0)),
        ("m7i.metal-24xl", (96, 0)),
        ("g6.12xlarge", (48, 4)),
        ("n2d-standard-96", (96, 0)),
        ("n1-standard-32-nvidia-tesla-t4-2", (32, 2)),
        ("n1-highcpu-4-nvidia-t4-16gb-1", (4, 1)),
        ("g9z.xlarge", None),
        ("g2-standard-4", None),
        ("m5.huge", None),
        ("laptop", None),
    ],
)
def test_a_size_comes_from_the_name_and_gpus_are_never_guessed(name, size):
    assert size_of(name) == size


def test_sizes_agree_with_rays_table_of_aws_instances(real_files):
    with (real_files / "2025-08-23/release/ray_release/buildkite/aws_instance_types.csv").open() as table:
        expected = {row["instance"]: (int(row["cpus"]), int(row["gpus"])) for row in csv.DictReader(table)}
    assert len(expected) > 400
    assert {name: size_of(name) for name in expected} == expected
