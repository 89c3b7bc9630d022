"""Tables that rearrange the samples of other tables, and copy nothing."""
