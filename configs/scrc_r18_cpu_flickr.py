# The SCRC baseline on the region pathway of dbnet_r18_cpu_flickr.
_base_ = "densecap_r18_cpu_flickr.py"

model = dict(region_pathway=dict(type="SceneRegionPathway"), head=dict(type="SCRCHead"))
