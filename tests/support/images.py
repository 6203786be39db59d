"""Requests with images, for a worker in this process."""

import base64

import pytest
from msgspec.structs import asdict

from support.models.vision import picture, stock_answer
from support.workers import choices
from warmbatch.formats.images.checks import check_image
from warmbatch_worker.request import Chat, Image, Reporting, Request, Sampling, Stopping

CAT, DOG, TALL = picture(1), picture(2), picture(3, size=(24, 60))
# The parts of each row's message. The first two images have one size, so their tokens are the same.
ROWS = [
    [CAT, "What is it?"],
    [CAT, "What is its colour?"],
    [DOG, "What is it?"],
    ["Compare ", TALL, " with ", CAT, DOG],
    ["The sky is"],
]


def data_address(image):
    return "data:image/png;base64," + base64.b64encode(image).decode()


def asking(address, question="What?"):
    """Return the body of a Batch row that asks about an image."""
    content = [{"type": "image_url", "image_url": {"url": address}}, {"type": "text", "text": question}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 5, "temperature": 0}


def image_request(parts, max_tokens=5, **fields):
    text = ""
    images = []
    for part in parts:
        if isinstance(part, str):
            text += part
        else:
            images.append(Image(message=0, offset=len(text), data=part, **asdict(check_image(part))))
    usual = {"sampling": Sampling(temperature=0.0), "reporting": Reporting(logprobs=0, return_token_ids=True)}
    chat = Chat([{"role": "user", "content": text}], images=images)
    return Request([chat], seed=0, stopping=Stopping(max_tokens), **usual | fields)


def scored_answers(worker, rows, max_tokens=5):
    found = [own[0] for own in choices(worker, [image_request(parts, max_tokens) for parts in rows])]
    return [(choice.token_ids, [each.token.logprob for each in choice.logprobs]) for choice in found]


def stock_answers(model, folder, rows, max_tokens=5):
    answers = (stock_answer(model, folder, parts, max_tokens) for parts in rows)
    return [(tokens, pytest.approx(logprobs, abs=5e-4)) for tokens, logprobs in answers]
