Collections:
  - Name: DBNet (phrase detection)
    Paper:
      Title: Discriminative Bimodal Networks for Visual Localization and Detection with Natural Language Queries
      URL: https://arxiv.org/abs/1704.03944
    README: README.md

Models:
  - Name: dbnet_demo
    In Collection: DBNet (phrase detection)
    Config: configs/dbnet_demo.py
  - Name: dbnet_finetune
    In Collection: DBNet (phrase detection)
    Config: configs/dbnet_finetune.py
  - Name: dbnet_finetune_long
    In Collection: DBNet (phrase detection)
    Config: configs/dbnet_finetune_long.py
  - Name: dbnet_finetune_phrases
    In Collection: DBNet (phrase detection)
    Config: configs/dbnet_finetune_phrases.py
  - Name: dbnet_owlvit_b32
    In Collection: DBNet (phrase detection)
    Config: configs/dbnet_owlvit_b32.py
  - Name: dbnet_owlvit_b32_frozen
    In Collection: DBNet (phrase detection)
    Config: configs/dbnet_owlvit_b32_frozen.py
  - Name: dbnet_r101_edgebox_vg
    In Collection: DBNet (phrase detection)
    Config: configs/dbnet_r101_edgebox_vg.py
  - Name: dbnet_r101_vg
    In Collection: DBNet (phrase detection)
    Config: configs/dbnet_r101_vg.py
  - Name: dbnet_r18_cpu_flickr
    In Collection: DBNet (phrase detection)
    Config: configs/dbnet_r18_cpu_flickr.py
  - Name: dbnet_r18_flickr
    In Collection: DBNet (phrase detection)
    Config: configs/dbnet_r18_flickr.py
  - Name: dbnet_r18_plus_flickr
    In Collection: DBNet (phrase detection)
    Config: configs/dbnet_r18_plus_flickr.py
  - Name: dbnet_r50_fpn_vg
    In Collection: DBNet (phrase detection)
    Config: configs/dbnet_r50_fpn_vg.py
  - Name: dbnet_vgg16_edgebox_ablation1-none_vg
    In Collection: DBNet (phrase detection)
    Config: configs/dbnet_vgg16_edgebox_ablation1-none_vg.py
  - Name: dbnet_vgg16_edgebox_ablation2-pruning_vg
    In Collection: DBNet (phrase detection)
    Config: configs/dbnet_vgg16_edgebox_ablation2-pruning_vg.py
  - Name: dbnet_vgg16_edgebox_ablation3-outside_vg
    In Collection: DBNet (phrase detection)
    Config: configs/dbnet_vgg16_edgebox_ablation3-outside_vg.py
  - Name: dbnet_vgg16_edgebox_no-bias_vg
    In Collection: DBNet (phrase detection)
    Config: configs/dbnet_vgg16_edgebox_no-bias_vg.py
  - Name: dbnet_vgg16_edgebox_no-voc_vg
    In Collection: DBNet (phrase detection)
    Config: configs/dbnet_vgg16_edgebox_no-voc_vg.py
  - Name: dbnet_vgg16_edgebox_vg
    In Collection: DBNet (phrase detection)
    Config: configs/dbnet_vgg16_edgebox_vg.py
  - Name: dbnet_vgg16_vg
    In Collection: DBNet (phrase detection)
    Config: configs/dbnet_vgg16_vg.py
  - Name: densecap_r18_cpu_flickr
    In Collection: DBNet (phrase detection)
    Config: configs/densecap_r18_cpu_flickr.py
  - Name: densecap_vgg16_edgebox_vg
    In Collection: DBNet (phrase detection)
    Config: configs/densecap_vgg16_edgebox_vg.py
  - Name: scrc_r18_cpu_flickr
    In Collection: DBNet (phrase detection)
    Config: configs/scrc_r18_cpu_flickr.py
  - Name: scrc_vgg16_edgebox_vg
    In Collection: DBNet (phrase detection)
    Config: configs/scrc_vgg16_edgebox_vg.py
  - Name: dbnet_vgg16_cpu_flickr
    In Collection: DBNet (phrase detection)
    Config: configs/dbnet_vgg16_cpu_flickr.py
