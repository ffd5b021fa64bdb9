# Use of medical services in panel 21 of the Medical Expenditure Panel Survey.
_target_: cardcp.data.meps.MEPS
agree: false  # to its data use agreement
panel: 21
year: 16
target: utilization
task: regression
file: meps/h192ssp.zip
members: [h192.ssp]
url: https://meps.ahrq.gov/mepsweb/data_files/pufs/h192ssp.zip
sha256: null  # none is known
