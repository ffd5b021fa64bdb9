# 1,797 handwritten digits of 8 × 8 pixels.
_target_: cardcp.data.bundled.Bundled
source: digits
target: digit
