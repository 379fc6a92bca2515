"""Find the fastest correct candidate on one provider.

A strategy chooses plans, and a Search keeps their candidates. Builds turns a plan into a bundle,
and Trials verifies, judges and times it. Artifacts then proves the winner in the version's folder.
"""
