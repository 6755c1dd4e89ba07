"""OpenTelemetry spans, by the GenAI conventions. Only `switch` is imported before a run is traced."""
