"""Carries out flows: functions whose steps are stored, and which run again from their start after a crash."""
