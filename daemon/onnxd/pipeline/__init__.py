"""The order of a job's stages, the search over candidates, and the choice of winner."""
