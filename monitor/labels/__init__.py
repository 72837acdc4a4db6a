"""The label model: delay distributions, sampling rates, and the correction of counts for them.

There are two estimators of label delay. `delay.ChainLadderDelayModel` fits the recent history, and corrects the
metrics. `reference_delay.LabelArrivalModel` fits the reference period, and gives the detector its expected counts.
"""
