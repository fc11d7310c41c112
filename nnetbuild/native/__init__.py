"""Matrix products by machine code of our own, on processors where that beats torch. Internal."""
