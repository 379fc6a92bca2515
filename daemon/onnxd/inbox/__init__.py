"""Watch the inbox, group its files into drops, wait for each to settle, and snapshot it."""
