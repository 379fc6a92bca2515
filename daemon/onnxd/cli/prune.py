"""`onnxd prune`."""

from typing import Annotated

import typer

from onnxd.cli.common import ConfigFile, configured, say, writing


def prune(
    config: ConfigFile = None,
    versions: Annotated[
        int | None, typer.Option(min=1, help="Keep this many of each model, not [retention]'s.")
    ] = None,
    days: Annotated[
        float | None, typer.Option(min=0, help="Keep snapshots and logs this long.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
) -> None:
    """Remove old versions, snapshots, logs and caches; never `latest`."""
    from onnxd.jobs.notifications import Notifications
    from onnxd.versions import retention

    with configured(config) as settings, writing(settings) as queue:
        flags = {"versions": versions, "days": days}
        given = {key: value for key, value in flags.items() if value is not None}
        kept = settings.retention.model_copy(update=given)
        removed = retention.prune(
            settings.model_copy(update={"retention": kept}), queue.engine, dry_run=dry_run
        )
        if removed and not dry_run:
            Notifications(settings, queue).write_index()
    for path in removed:
        say(f"{'Would remove' if dry_run else 'Removed'} {path}")
    if not removed:
        say(
            f"Nothing to remove: {kept.versions or 'all'} versions of each model stay, and "
            f"snapshots and logs for {kept.days:g} days."
        )
