"""Images through `run`, `plan` and recipes, in each form that a row can have them."""

import io
import json

import PIL.Image
import PIL.ImageDraw
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from support.batches import bodies
from support.images import CAT, DOG, asking, data_address
from support.models.vision import save_vision_model, stock_answer

FLAGS = ("--prompt", "{{ question }}", "--max-tokens", "5")
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


class Stock:
    def __init__(self, folder):
        self.folder = folder
        self._model = save_vision_model(folder, "idefics3")
        self._tokenizer = AutoTokenizer.from_pretrained(folder)

    def __call__(self, *parts):
        tokens, _ = stock_answer(self._model, self.folder, parts, 5)
        return self._tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    stock = Stock(tmp_path_factory.mktemp("model"))
    assert stock(CAT, "What?") != stock(DOG, "What?")
    return stock


def test_chat_and_responses_rows(run, output, stock):
    parts = [{"type": "input_text", "text": "What?"}, {"type": "input_image", "image_url": data_address(DOG)}]
    body = {"input": [{"role": "user", "content": parts}], "max_output_tokens": 5, "temperature": 0}
    rows = [asking(data_address(CAT)), asking(data_address(CAT), "Who?"), asking("data:image/png;base64,?")]
    done = run([*rows, json.dumps({"custom_id": "r", "url": "/v1/responses", "body": body})], model=stock.folder)
    first, second, broken, response = bodies(output)
    assert done.status == 3
    assert [each["choices"][0]["message"]["content"] for each in (first, second)] == [
        stock(CAT, "What?"),
        stock(CAT, "Who?"),
    ]
    assert "`data:` address that is not valid" in broken["error"]["message"]
    assert response["output"][0]["content"][0]["text"] == stock("What?", DOG)


def test_each_form_of_a_column(ask, stock, tmp_path):
    (tmp_path / "cat.png").write_bytes(CAT)
    (tmp_path / "dog.png").write_bytes(DOG)
    table = {
        "question": ["What?"] * 3,
        "bytes": [CAT, DOG, None],
        "struct": [{"bytes": DOG, "path": "absent.png"}, {"bytes": None, "path": "cat.png"}, {"bytes": CAT}],
        "paths": [["cat.png", "dog.png"], [data_address(DOG)], ["cat.png"]],
    }
    pq.write_table(pa.table(table), path := tmp_path / "table.parquet")
    flags = ("--image", "bytes", "--image", "struct", "--image", "paths")
    assert ask(path, *FLAGS, *flags, model=stock.folder, to="out.parquet").status == 3
    result = pq.read_table(tmp_path / "out.parquet")
    assert result["output"].to_pylist() == [stock(CAT, DOG, CAT, DOG, "What?"), stock(DOG, CAT, DOG, "What?"), None]
    assert "`bytes` holds no image" in result["error"][2].as_py()
    assert result["bytes"].to_pylist() == table["bytes"]


def test_a_changed_file_is_answered_anew_and_an_unchanged_one_is_not(ask, stock, tmp_path):
    (table := tmp_path / "table.csv").write_text("question,file\nWhat?,pet.png\n")
    jobs = []
    for image in (CAT, CAT, DOG):
        (tmp_path / "pet.png").write_bytes(image)
        done = ask(table, *FLAGS, "--image", "file", model=stock.folder)
        assert done.rows[0]["output"] == stock(image, "What?")
        jobs.append(done.stats["job"])
    assert jobs[0] == jobs[1] != jobs[2]


def test_a_column_of_messages_and_a_truncated_cell_keep_their_images(ask, stock, tmp_path):
    (tmp_path / "cat.png").write_bytes(CAT)
    row = {"chat": asking("cat.png")["messages"], "question": "the sky " * 900, "file": "cat.png"}
    (table := tmp_path / "table.jsonl").write_text(json.dumps(row))
    (answered,) = ask(table, "--messages", "chat", "--max-tokens", "5", model=stock.folder).rows
    assert answered["output"] == stock(CAT, "What?")
    (cut,) = ask(table, *FLAGS, "--image", "file", "--truncate", "question", model=stock.folder).rows
    assert (cut["truncated"], cut["error"], cut["prompt_tokens"]) == (True, None, 507)


def test_a_retry_fetches_what_was_unreachable_and_a_worker_never_fetches(run, output, stock, site):
    site.replies = {"/cat": CAT, "/dog": 503}
    rows = [asking(f"{site.url}/cat"), asking(f"{site.url}/dog")]
    flags = ("--allowed-media-domains", "127.0.0.1")
    assert run(rows, *flags, model=stock.folder).status == 3
    assert "status 503" in bodies(output)[1]["error"]["message"]
    site.replies["/dog"] = DOG
    assert run(rows, *flags, "--retry", "failed", model=stock.folder).status == 0
    texts = [body["choices"][0]["message"]["content"] for body in bodies(output)]
    assert texts == [stock(CAT, "What?"), stock(DOG, "What?")]
    assert site.requests["/cat"] == 1


def test_plan_counts_what_run_computes(run, warmbatch, stock, tmp_path):
    rows = [asking(data_address(image), question) for image in (CAT, DOG) for question in ("What?", "Who?")]
    tokens = run(rows, model=stock.folder).stats["tokens"]
    planned = json.loads(warmbatch("plan", tmp_path / "batch.jsonl", "--model", stock.folder, "--json").out)["tokens"]
    assert (planned["prompt"], planned["prompt_computed"]) == (tokens["prompt"], tokens["prompt_computed"])


@pytest.mark.parametrize("flags", [("--embed", "a"), ("--messages", "a"), ("--prompt", "a", "--raw"), ("--score", "a")])
def test_a_column_of_images_needs_a_chat_prompt(ask, tmp_path, flags):
    done = ask(tmp_path / "table.csv", "--image", "file", *flags)
    assert (done.status, "--image" in done.err) == (2, True)


def test_a_table_in_a_bucket_names_the_objects_beside_it(ask, stock, s3):
    objects = {"set/table.csv": b"question,file\nWhat?,cat.png\nWhat?,../dog.png\n", "set/cat.png": CAT, "dog.png": DOG}
    for key, content in objects.items():
        s3.client.put_object(Bucket=s3.bucket, Key=key, Body=content)
    inside, outside = ask(f"{s3.url}/set/table.csv", *FLAGS, "--image", "file", model=stock.folder).rows
    assert inside["output"] == stock(CAT, "What?")
    assert "outside the folders" in outside["error"]
    s3.client.put_object(Bucket=s3.bucket, Key="set/cat.png", Body=DOG)
    changed, _ = ask(f"{s3.url}/set/table.csv", *FLAGS, "--image", "file", model=stock.folder).rows
    assert changed["output"] == stock(DOG, "What?")


def test_a_recipe_captions_and_judges_pictures(warmbatch, stock, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "cat.png").write_bytes(CAT)
    (tmp_path / "elsewhere" / "dog.png").write_bytes(DOG)
    rows = [{"file": each} for each in ("cat.png", "../elsewhere/dog.png", data_address(CAT), "../recipe.yaml")]
    (tmp_path / "set" / "pets.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (recipe := tmp_path / "recipe.yaml").write_text(
        f"name: pets\nmodel: {stock.folder}\nsource: {{table: set/pets.jsonl, allowed_local_media_path: elsewhere}}\n"
        "steps:\n"
        "- generate: {column: caption, image: file, prompt: 'What?', temperature: 0, max_tokens: 5, ignore_eos: true}\n"
        "- judge: {image: file, rubric: 'Is it sharp?'}\n"
    )
    done = warmbatch("recipe", "run", recipe, "-o", tmp_path / "out", "--dtype", "float32")
    assert done.status == 0, done.err
    dataset, rejected = (pq.read_table(tmp_path / "out" / part).to_pylist() for part in ("data", "rejected"))
    assert [row["caption"] for row in dataset] == [stock(image, "What?").strip() for image in (CAT, DOG, CAT)]
    assert all(1 <= row["score"] <= 5 for row in dataset)
    assert "outside the folders" in rejected[0]["reason"]


@pytest.mark.slow
def test_smolvlm_reads_a_sign_as_transformers_does(run, output):
    sign = PIL.Image.new("RGB", (640, 150), "white")
    PIL.ImageDraw.Draw(sign).text((60, 10), "HOTEL", fill="black", font_size=110)
    sign.save(file := io.BytesIO(), "PNG")
    row = asking(data_address(file.getvalue()), "Which word is this?")
    assert run([row | {"return_token_ids": True}], model=SMOLVLM).status == 0
    inputs = AutoProcessor.from_pretrained(SMOLVLM).apply_chat_template(
        row["messages"], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    (body,) = bodies(output)
    (choice,) = body["choices"]
    assert body["prompt_token_ids"] + choice["token_ids"] == model.generate(**inputs, max_new_tokens=5)[0].tolist()
    assert "hotel" in choice["message"]["content"].lower()
