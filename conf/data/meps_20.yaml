# Use of medical services in panel 20 of the Medical Expenditure Panel Survey.
_target_: cardcp.data.meps.MEPS
agree: false  # to its data use agreement
panel: 20
year: 15
target: utilization
task: regression
file: meps/h181ssp.zip
members: [h181.ssp]
url: https://meps.ahrq.gov/mepsweb/data_files/pufs/h181ssp.zip
sha256: null  # none is known
