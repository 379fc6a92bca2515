"""Prove each artifact through the version's run.py, and keep its entry for the manifest."""

from dataclasses import replace
from pathlib import Path

from onnxd import messages as m
from onnxd.catalog.providers import required_config
from onnxd.executors.stages import Stages
from onnxd.messages import VERSION, StageError
from onnxd.outbox import manifest
from onnxd.outbox.proven import digests_to_prove
from onnxd.outbox.run_py import write_code
from onnxd.search.plan import Plan
from onnxd.store.disk import total_bytes
from onnxd.store.progress import Place


class Artifacts:
    def __init__(self, stages: Stages, exported: m.Exported) -> None:
        self._stages, self._exported = stages, exported
        self.folder = stages.folder / VERSION
        self.entries: dict[str, m.Artifact] = {}

    def prove(self, place: Place, plan: Plan, bundle: m.Bundle, request: m.Prove) -> m.Proof:
        """The bundle's files must already lie in the artifact's folder."""
        name, task = request.artifact, self._exported.task
        entry = self._entry(plan, bundle, request)
        write_code(self.folder)
        # Before any file is read, since a worker may have left a huge sparse one.
        self._stages.check_size("The version holds", total_bytes(self.folder))
        proven = digests_to_prove(self.folder, name, entry, self._stages.heartbeat)
        entry = replace(entry, proven=proven)
        manifest.write_draft(self.folder, task, {name: entry})
        # A resumed job need not prove the portable model again, if its files are unchanged.
        files = bundle.paths if name == "portable" else None
        proof = self._stages.run(place, request, files)
        self.entries[name] = replace(entry, errors=proof.errors, output_sizes=proof.output_sizes)
        return proof

    def _entry(self, plan: Plan, bundle: m.Bundle, request: m.Prove) -> m.Artifact:
        files = {}
        for format in ("onnx", "ort"):
            path = f"{request.artifact}/model.{format}"
            if (self.folder / path).exists():
                files[format] = path
        libraries = tuple(f"lib/{Path(library).name}" for library in request.session.libraries)
        return m.Artifact(
            plan.name,
            files,
            replace(request.session, libraries=libraries),
            recipe=plan.steps,
            graphs=bundle.graphs,
            carried=bundle.carried,
            shares_weights=bundle.shares_weights,
        )

    def add_portable(self, tolerance: m.Tolerance) -> m.Session:
        """Return its settings: the runtime's own optimizations, unless they change its answers."""
        try:
            return self._prove_portable("all", tolerance)
        except StageError:
            return self._prove_portable("disabled", tolerance)

    def _prove_portable(self, level: m.Level, tolerance: m.Tolerance) -> m.Session:
        bundle, plan = self._exported.bundle, Plan().then_label("plain")
        config = required_config(m.CPU, self._exported)
        session = m.Session(config=config, optimization=level, libraries=bundle.libraries)
        request = m.Prove("portable", session, tolerance, tolerance, entry=bundle.entry)
        self.prove(Place("verify", "portable", plan.name), plan, bundle, request)
        return session
