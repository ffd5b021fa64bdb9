# A gas turbine's emissions. For the other one: data.target=CO.
_target_: cardcp.data.published.Published
columns: [AT, AP, AH, AFDP, GTEP, TIT, TAT, TEY, CDP, CO, NOX]
target: NOX
ignore: [CO, NOX]
rows: 36733
file: gas_turbine/gas_turbine.zip
members: [gt_2011.csv, gt_2012.csv, gt_2013.csv, gt_2014.csv, gt_2015.csv]
url: https://archive.ics.uci.edu/static/public/551/gas+turbine+co+and+nox+emission+data+set.zip
sha256:
  - d87ceef9aa59533cc7d924d10de241b1b06ecd11f9b26bab59191ea0f8a76b9a
  - be54b9d0e1a7de40c55d32fa489e75de892b000c066b5a09f09a19124ee29100
  - 13c437bb440ec2045bd12057e6654c41dd4107a661eac16ba2e878e897a08f9e
  - c2a03c92c9c3207aad0c6be7de8d9b5b4bfa4720ad0efb2c1f21b6cec4d3f3fa
  - 9b08f35fde0d4b138232a605db4093c2b8bf9d6757e6f1fbd9534ad616c13591
