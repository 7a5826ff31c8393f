"""The search strategies. `pipeline.STRATEGIES` maps the `strategy` key of a space to one."""
