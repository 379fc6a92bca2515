"""`onnxd rollback`."""

from typing import Annotated

import typer

from onnxd.cli.common import ConfigFile, configured, find_job, require_owner, say, writing


def rollback(
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    version: Annotated[
        int | None, typer.Argument(help="Default: the one before. A later one works too.")
    ] = None,
    config: ConfigFile = None,
) -> None:
    """Point a model's `latest` at another version."""
    import structlog

    from onnxd.jobs.notifications import Notifications
    from onnxd.outbox.publish import ModelFolder

    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    with configured(config) as settings:
        require_owner(settings)
        named = find_job(settings, model, by_number=False)
        name = named["model"]
        if "/" in model and version is None:
            version = named["version"]
        with writing(settings) as queue:
            outbox = ModelFolder(settings.paths.outbox, name)
            notifications = Notifications(settings, queue)
            job_id, before, after = queue.latest.roll_back(name, version, outbox.point_latest)
            say(f"{name}: latest is now version {after}, and was {before}.")
            if loss := find_job(settings, str(job_id))["regression"]:
                say(f"Version {after} is itself a regression: {loss}.")
            notifications.write_index()
            notifications.send(job_id, "rollback")
    for problem in notifications.problems:
        say(f"onnxd: {problem.message}", err=True)
    raise typer.Exit(1 if notifications.problems else 0)
