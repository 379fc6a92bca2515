"""What promotion needs of each version, and the release that last saw each drop."""

from alembic import op
from sqlalchemy import JSON, Column, Text

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("job", Column("scores", JSON))
    op.add_column("job", Column("judged_rows", JSON))
    op.add_column("job", Column("review", Text))
    op.add_column("seen", Column("release", Text))
    op.execute(
        """UPDATE job SET review = 'passed over' WHERE version NOT NULL AND EXISTS (
               SELECT 1 FROM latest JOIN job chosen ON chosen.id = latest.job_id
               WHERE latest.model = job.model AND latest.reviewed NOT NULL
                 AND (job.position, job.id) > (chosen.position, chosen.id))"""
    )
    op.execute(
        """UPDATE job SET review = 'chosen'
           WHERE id IN (SELECT job_id FROM latest WHERE reviewed NOT NULL)"""
    )
