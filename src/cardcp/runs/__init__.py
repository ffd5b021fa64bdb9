"""Run folders, what is stored in them, and the stages in order."""
