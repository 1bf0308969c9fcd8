"""The debugger's results, laid out for people. The commands and the demo share them."""
