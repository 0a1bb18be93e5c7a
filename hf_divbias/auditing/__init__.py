"""Find the cues that a classifier relies on. The entry point is `search.find_shortcuts`.

A cue is a shortcut if (1) it is correlated with a class in training, (2) the model's answer changes when only the cue
is changed, and (3) the correlation is lost in the target or test rows. Real evidence passes the first two tests as
well, so only the third makes a finding `shown`.
"""
