# How 442 patients' diabetes progressed in a year.
_target_: cardcp.data.bundled.Bundled
source: diabetes
target: progression
