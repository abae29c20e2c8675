"""Detect the tool-call format of a chat template.

`probes` renders known turns through the template. `detector` tries each catalog format and then
one derived by `blocks` and `frames`, and returns the first that passes `verification`.
"""

from callwright.detection.detector import detect_format

__all__ = ["detect_format"]
