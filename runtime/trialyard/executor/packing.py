"""Gathers from this process all that its trials need: pickles, files, and what the script has set up."""

import io
import os
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import FunctionType

from trialyard import interpreter_settings
from trialyard.client import folders, variables
from trialyard.client.imported_names import stand_ins
from trialyard.client.lost_settings import lost_settings
from trialyard.client.own_code import OwnCode
from trialyard.client.provenance import provenance
from trialyard.client.requirements import package_entries
from trialyard.client.shipping import Shipment, mentioned_modules, zipped
from trialyard.client.steps import steps_of_script
from trialyard.engine.pickling import Pickled, pickled, pickled_if_small
from trialyard.executor.arguments import described_arguments
from trialyard.executor.code import Code, Plan
from trialyard.libraries import installed_versions
from trialyard.model.param_space import ParamSpace
from trialyard.model.runtime_env import RuntimeEnv
from trialyard.model.script import DEFINITIONS, JOB_PACKAGES, SCRIPT_NAMES, WORKING_DIR, Folders, Script

_DEFINITION_BYTES = 2**20


def pack(
    trainable: object,
    origin: object,
    space: ParamSpace,
    plan: Plan,
    env: RuntimeEnv,
    kept: Folders,
    storage: Path,
    earlier: Code | None = None,
    is_for_tune: bool = False,
) -> Code:
    """`origin` is what the user passed, of which `trainable` may be an adapter.

    With the `earlier` code of the same experiment, the packages are its, whatever their files hold by now.
    A script that `is_for_tune` is not warned of what trials do not get from it, since Tune's do not either.
    """
    own = OwnCode(origin)
    if env.working_dir:
        env = replace(env, working_dir=str(Path(env.working_dir).expanduser().resolve()))
    packages = _stored_packages(earlier) if earlier else package_entries(env, storage)
    steps = steps_of_script(own)
    parts = (
        pickled(trainable, "The trainable", own.by_value, stand_ins(own, steps)),
        pickled(space, "param_space", own.by_value),
    )
    planned = pickled(plan, "resources, search, scheduler or early_stopping", own.by_value)
    imports = own.imported_by_script()
    reached = own.reached_from([*imports, *own.imported_for_effect(), *parts[0].modules, *parts[1].modules])
    # An installed program, such as pytest, may have imported much that has nothing to do with the sweep.
    needed = (
        own.modules if own.script else own.modules.keys() & {*reached, *own.reached_from(planned.modules)}
    )
    shipment = Shipment(own, sorted(needed), env, storage)
    entries, uses_globals = shipment.entries(), parts[0].uses_globals or parts[1].uses_globals
    entries |= _definitions(own, uses_globals)
    kept = _add_working_dir(entries, env, kept, storage)
    by_value = [each.__name__ for each in own.by_value]
    # One that is not shipped is on the nodes already, as a library is.
    shipped = {name for name in reached if name in own.modules and shipment.holds(name)}
    libraries = [name for name in reached if name not in {*shipped, *by_value, *SCRIPT_NAMES}]
    if parts[0].imports_tune:
        # Under Tune it is there before the function runs, and importing it would cost each trial a second.
        libraries.append("ray.tune")
    loaded = {name.partition(".")[0] for name in sys.modules.copy()} - own.modules.keys() - {*SCRIPT_NAMES}
    script = Script(
        argv=list(map(str, sys.argv)) if own.script and own.file else [],
        file=own.file and os.path.abspath(own.file) if own.script else "",
        by_value=by_value,
        imports=[name for name in imports if name in shipped],
        libraries=libraries,
        uses_globals=uses_globals,
        interpreter=interpreter_settings.read(loaded) if own.script else {},
        versions=installed_versions(),
        mentioned=sorted(mentioned_modules(entries) | (loaded if own.script else _tops(libraries))),
    )
    warnings = list(shipment.warnings)
    if not is_for_tune:
        warnings += _copied_generators(own, parts[0])
        warnings += lost_settings(own, steps, origin, carried=set(map(id, parts[0].globals.values())))
    return Code(
        parts[0].data,
        parts[1].data,
        planned.data,
        zipped(_without_secrets(entries) | packages),
        parts[0].holds_references or parts[1].holds_references,
        script=script,
        folders=kept,
        env=env,
        set_by_script=sorted(variables.drivers_variables({}).set_by_script),
        warnings=warnings + variables.withheld(env.env_vars),
        provenance=provenance(Path(env.working_dir or next(iter(own.main_roots), ".")), script.versions),
        arguments=described_arguments(origin, space, plan, env, kept),
    )


def _without_secrets(entries: dict[str, Path | bytes]) -> dict[str, Path | bytes]:
    return {
        name: each
        for name, each in entries.items()
        if isinstance(each, bytes) or not folders.is_job_file_with_variables(each)
    }


def _stored_packages(code: Code) -> dict[str, Path | bytes]:
    if not code.env.pip:
        return {}
    with zipfile.ZipFile(io.BytesIO(code.modules)) as archive:
        return {name: archive.read(name) for name in archive.namelist() if name.startswith(JOB_PACKAGES)}


def _tops(names: list[str]) -> set[str]:
    return {name.partition(".")[0] for name in names}


def _add_working_dir(
    entries: dict[str, Path | bytes], env: RuntimeEnv, kept: Folders, storage: Path
) -> Folders:
    base = Path(env.working_dir or os.getcwd())
    excludes = folders.ignore_patterns(base, env.excludes)
    if not env.working_dir:
        return replace(kept, links=folders.named_links(base, env.links), excludes=excludes)
    found = folders.working_dir(env, storage)
    entries |= {f"{WORKING_DIR}/{name}": path for name, path in found.files.items()}
    return replace(kept, start_in_trial_dir=True, links=found.links, excludes=excludes, empty=found.empty)


def _definitions(own: OwnCode, with_functions: bool) -> dict[str, Path | bytes]:
    kinds = (type, FunctionType) if with_functions else (type,)
    found: dict[str, Path | bytes] = {}
    for name, value in list(vars(own.script).items()) if own.script else ():
        is_defined_here = issubclass(type(value), kinds) and value.__module__ in SCRIPT_NAMES
        if is_defined_here and (data := pickled_if_small(value, own.by_value, _DEFINITION_BYTES)):
            found[f"{DEFINITIONS}/{name}"] = data
    return found


def _copied_generators(own: OwnCode, trainable: Pickled) -> Iterator[str]:
    if generators := trainable.generators:
        names = [
            name
            for module in filter(None, [own.script, *own.by_value])
            for name, value in vars(module).items()
            if any(value is each for each in generators)
        ]
        which = (
            f"the random generator {names[0]}"
            if names
            else f"a random generator ({type(generators[0]).__name__})"
        )
        yield (
            f"The trainable holds {which}, and each trial gets a copy of it, so all draw the same numbers. "
            "Unless that is meant, make the generator inside the trainable."
        )
