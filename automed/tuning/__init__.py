"""The search: a strategy plans and proposes trials, and one pipeline runs and scores them."""
