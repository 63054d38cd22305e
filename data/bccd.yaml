# Blood cells: 364 images, labeled by the BCCD project. MIT license.
download:
  - url: https://github.com/Shenggan/BCCD_Dataset/archive/d272fb14cdff6e473fafeeeba32aba5f560e9e43.zip
unpack: BCCD_Dataset-d272fb14cdff6e473fafeeeba32aba5f560e9e43/BCCD
