"""The whole job in miniature: make scenes, train, test on unseen ones, and draw."""

from pathlib import Path

from dbnet_mm.apis.config import load_config
from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.apis.testing import Queries, run_test
from dbnet_mm.apis.training import train
from dbnet_mm.data.scenes import write_scenes
from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.engine.work_folder import MODEL_FOLDER, check_work_folder
from dbnet_mm.evaluation.scoring import Scores
from dbnet_mm.evaluation.tables import format_scores, headline
from dbnet_mm.inference.inferencer import PhraseInferencer
from dbnet_mm.inference.report import draw_detections, numbered
from dbnet_mm.utils.files import atomic_folder, write_json
from dbnet_mm.utils.images import Photo, read_image
from dbnet_mm.utils.outputs import FIGURES, check_output_folder, free_name, require_new_folder
from dbnet_mm.visualization.drawing import contact_sheet, save_picture

_SCENES = {"train": 2000, "val": 100, "test": 200}
_PICTURES = 8


def _draw(work_dir: Path, scenes: Path) -> Path:
    table, inferencer = open_table(scenes), PhraseInferencer(work_dir / MODEL_FOLDER)
    pictures = []
    for number, image in enumerate(table.split_images("test")[:_PICTURES]):
        pixels = read_image(table.image_paths[image])
        phrases = table.phrases.take(table.region_phrases[table.regions_of(image)])
        texts = phrases[number % 3 :: 3]  # one wording of each object
        found = inferencer(pixels, texts, top_k=1)[0]["detections"]
        pictures.append(draw_detections(Photo.of(pixels), found, numbered(texts), side=320))
        save_picture(pictures[-1], work_dir / "pictures" / f"{table.image_ids[image]}.png")
    return save_picture(contact_sheet(pictures), work_dir / "results.png")


def demo(work_dir: Path, options: dict | None = None) -> Scores:
    settings = {"work_dir": str(work_dir), "log_level": "WARNING"} | (options or {})
    cfg = load_config("dbnet_demo", settings)
    work_dir = Path(cfg.work_dir)
    check_output_folder(work_dir)
    check_work_folder(work_dir)
    scenes, model = work_dir / "generated_scenes", work_dir / MODEL_FOLDER
    if not (scenes / "region_descriptions.json").is_file():  # else an earlier demo wrote them
        require_new_folder(scenes)
        print(f"Generating {sum(_SCENES.values()):,} scenes in {scenes}", flush=True)
        with atomic_folder(scenes) as draft:
            write_scenes(draft, _SCENES)
    data = DataOptions(str(scenes))

    print("Training a small DBNet", flush=True)
    train(cfg, data)
    scores = run_test(cfg, model, data)
    shuffled = run_test(cfg, model, data, queries=Queries(level=0, shuffle_phrases=True))
    control = {"shuffled_phrases": {"localization": shuffled.localization}}
    write_json(free_name(work_dir / "metrics.json", FIGURES), scores.as_json() | control)
    sheet = _draw(work_dir, scenes)

    recalls = (headline(s)["recall@0.5"] for s in (scores, shuffled))
    print(f"On {_SCENES['test']} unseen scenes:\n{format_scores(scores)}")
    print("Recall@1 at IoU 0.5 is {:.1%}; with the phrases shuffled it is {:.1%}.".format(*recalls))
    print(f"See {sheet}. The model is in {model}.")
    return scores
