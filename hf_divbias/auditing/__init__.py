"""Name the cues that a classifier leans on. `search.find_shortcuts` is the way in.

A cue is a shortcut if it is tied to a class in training, the model's answer moves when the cue alone is changed, and
the tie fails in use. The first two are true of real evidence as well, so only the third makes a finding `shown`.
"""
