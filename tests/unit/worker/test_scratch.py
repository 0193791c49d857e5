from trialyard.trial.scratch import copy_checkpoint


def test_folders_that_link_to_each_other_are_copied_into_each_other_once(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    for name, other in ("ab", "ba"):
        (source / name).mkdir(parents=True)
        (source / name / "weights").write_text(name)
        (source / name / other).symlink_to(f"../{other}")

    copy_checkpoint(source, target)

    copies = {str(path.parent.relative_to(target)): path.read_text() for path in target.rglob("weights")}
    assert copies == {"a": "a", "a/b": "b", "b": "b", "b/a": "a"}
    assert (target / "a/b/a").is_symlink()
