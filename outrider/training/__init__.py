"""Distils a learned drafter from the target's own answers."""
