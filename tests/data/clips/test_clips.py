"""Reading texts about videos, CLIP4MC's pickles, and CLIP's tokeniser."""

import gzip
import json
import pickle

import numpy as np
import pytest

from vlp_jax.data.clips.frames import ClipSpan
from vlp_jax.data.clips.opening import open_clips
from vlp_jax.data.clips.reading import ClipRow, join_cues, read_clip_rows
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.formats.opening import detect_kind, open_source
from vlp_jax.data.pickles import read_pickled_arrays
from vlp_jax.data.posts.opening import open_posts
from vlp_jax.data.tokenizers.byte_pairs import BytePairs
from vlp_jax.data.tokenizers.clip_pairs import OPENAI_MERGES, ClipPairs, learn_clip_pairs
from vlp_jax.errors import UserError
from vlp_jax.weights.convert import load_tokenizer

TIMED = [("cows.mp4", "Milk & cows", 1.5, 4.0), ("cows.mp4", "Then 2 more", 3661.0, 3662.25)]
SEGMENTS = [
    {"id": 0, "text": text, "start": start, "end": end, "words": [{"word": "a"}]} for _, text, start, end in TIMED
]
TRANSCRIPTS = {
    "cows.srt": "1\n00:00:01,500 --> 00:00:04,000\n<i>Milk &\ncows</i>\n\n"
    "2\n01:01:01,000 --> 01:01:02,250\n{\\an8}Then 2 more\n",
    "COWS.en-GB.vtt": "WEBVTT\n\nNOTE by hand\n\nfirst\n00:01.500 --> 00:04.000 align:start\n<v Al>Milk &amp; cows\n\n"
    "00:05.000 --> 00:06.000\n\nNOTE nothing\n\n"
    "last one\n01:01:01.000 --> 01:01:02.250\nThen<01:01:01.500><c> 2 more</c>",
    "cows.en.vtt": "WEBVTT\n\n00:01.500 --> 00:04.000\n \nMilk & cows\n\n00:04.000 --> 00:04.010\nMilk & cows\n \n\n"
    "01:01:01.000 --> 01:01:02.250\nThen 2 more\n",
    "cows.json": json.dumps({"text": "all", "segments": SEGMENTS}),
    "cows.csv": "Start;Duration;Text\n1,5;2,5;Milk & cows\n\n1:01:01;1.25;Then 2 more\n",
    "cows.tsv": "start\tend\ttext\n1500\t4000\tMilk & cows\n3661000\t3662250\tThen 2 more\n",
    "all-ms.csv": "video_id,start_ms,End (ms),start_frame,narration\n"
    "cows.mp4,1500,4000,9,Milk & cows\ncows.mp4,3661000,3662250,9,Then 2 more",
    "all-nested.json": json.dumps({"version": 1, "clips": [{"video": "cows.mp4", "segments": SEGMENTS}]}),
    "all-mapped.json": json.dumps({"cows.mp4": SEGMENTS}),
    "all-zipped.json": json.dumps(
        {"cows.mp4": {"timestamps": [one[2:] for one in TIMED], "sentences": [one[1] for one in TIMED]}}
    ),
    "all.tsv": "My clips\nVideo\tCaption\tStart time\tEnd time\n"
    "cows.mp4\tMilk & cows\t1.5\t4\ncows.mp4\tThen 2 more\t3661\t3662.25",
    "all.jsonl": "\n".join(json.dumps({"video": v, "caption": [t], "start": s, "end": e}) for v, t, s, e in TIMED),
}


def read(folder, name, text, encoding="utf-8"):
    (folder / "cows.mp4").touch()
    (folder / name).write_bytes(text.encode(encoding))
    return read_clip_rows(open_source(folder / name), None)


@pytest.mark.parametrize("name", TRANSCRIPTS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_every_form_of_a_transcript_reads_alike(tmp_path, name, encoding, newline):
    mentions = read(tmp_path, name, TRANSCRIPTS[name].replace("\n", newline), encoding)
    assert [(one.video, one.text, one.start, one.end) for one in mentions] == TIMED
    assert detect_kind(open_source(tmp_path / name)) == "clips"
    if not name.startswith("all"):
        assert detect_kind(open_source(tmp_path)) == "clips" and read_clip_rows(open_source(tmp_path), None) == mentions


@pytest.mark.parametrize(
    "text",
    [
        '{"a.mp4": ["A cow."]}',
        '[{"id": "a.mp4", "caption": ["A cow."]}]',
        "a.mp4,A cow.",
        "video,thumbnail,text,sentiment,start,end\na.mp4,a.jpg,A cow.,positive,N/A,",
        '{"videos": [{"video_id": "a.mp4", "start": 9}], "sentences": [{"video_id": "a.mp4", "caption": "A cow."}]}',
        "file,text,size\na.mp4,A cow.,8 MB",
    ],
)
def test_captions_of_whole_videos(tmp_path, text):
    (one,) = read(tmp_path, "list.txt", text)
    assert (one.video, one.text, one.start, one.entity_size) == ("a.mp4", "A cow.", None, None)
    assert detect_kind(open_source(tmp_path / "list.txt")) == "clips"


def test_captions_of_photos_are_not_taken_for_clips(tmp_path):
    for text in (
        'image,caption\na.jpg,"A still from cows.mp4\n00:01 --> 00:02"',
        '[{"id": 7, "caption": "A cow.", "start": 3}]',
        "image,video_id,caption\n7,8,A cow.",
        "video_id,text,sentiment\n7,Nice,positive",
    ):
        (tmp_path / "list.txt").write_text(text)
        assert detect_kind(open_source(tmp_path / "list.txt")) != "clips"


def test_arrows_in_a_text_are_text(tmp_path):
    text = "1\n00:00:01,000 --> 00:00:02,000\n4 -> 16 sticks\n \n2\n00:00:02,000 --> 00:00:03,000\nwood --> planks"
    assert [cue.text for cue in read(tmp_path, "cows.srt", text)] == ["4 -> 16 sticks", "wood --> planks"]


def test_automatic_captions_lose_the_line_that_they_carry_over(tmp_path):
    text = (
        "WEBVTT\n\n00:01.000 --> 00:02.000\none\n\n00:02.000 --> 00:03.000\none\ntwo\n\n00:03.000 --> 00:04.000\ntwo\n"
    )
    assert [cue.text for cue in read(tmp_path, "cows.vtt", text)] == ["one", "two", "two"]


@pytest.mark.parametrize("seed", range(20))
def test_random_subtitles_read_back_and_joining_loses_no_word(tmp_path, seed):
    rng = np.random.default_rng(seed)
    times = rng.integers(1, 9000, (rng.integers(1, 20), 2)).cumsum().reshape(-1, 2)
    texts = [
        [" ".join(rng.choice(["a", "42", "<3", "é", "x>y"], 1 + rng.integers(4))) + "." for _ in range(2)]
        for _ in times
    ]
    stamps = [" --> ".join(f"00:{t // 60000:02}:{t // 1000 % 60:02},{t % 1000:03}" for t in pair) for pair in times]
    gap = rng.choice(["\n\n", "\n \n", "\n\n\n", "\n"])
    cues = list(
        read(tmp_path, "cows.srt", gap.join("\n".join([str(n), stamps[n], *lines]) for n, lines in enumerate(texts)))
    )
    assert [cue.text for cue in cues] == [" ".join(lines) for lines in texts]
    np.testing.assert_allclose([[cue.start, cue.end] for cue in cues], times / 1000)
    assert " ".join(cue.text for cue in join_cues(cues, 9)) == " ".join(cue.text for cue in cues)


def test_cues_are_joined_up_to_a_length_and_not_over_a_pause():
    cues = [ClipRow("", "a.mp4", "a b", start, start + 1) for start in (0, 1, 2, 60)]
    assert [(cue.start, cue.end) for cue in join_cues(cues, 4)] == [(0, 2), (2, 3), (60, 61)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("cows.srt", "1\n00:00:05,000 --> 00:00:04,000\nHi", "line 2: it ends at 4 s, before"),
        ("cows.vtt", "WEBVTT\n\n00:01.000 --> soon\nHi", "line 3: the cue cannot be read"),
        ("pigs.vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\nHi", "line 3: no video is named"),
        ("a.csv", "video,caption,start\na.mp4,Hi,3", "line 2: it has only one of start and end"),
        ("a.csv", "video,caption,entity_size\na.mp4,Hi,40", "line 2: the entity size 40"),
        ("a.csv", "video,words\na.mp4,Hi", "found no caption among"),
        ("a.csv", "video,caption\na.mp4,", "holds no captions"),
        (
            "cows.srt",
            "00:01,000 --> 00:02,000\nHi\n\n00:03,000 - 00:04,000\nHo",
            "line 4: the cue cannot be read",
        ),
        ("a.csv", "video,caption,start_frame\na.mp4,Hi,3", "'start_frame' looks like times"),
        ("a.csv", 'video,caption\n"a.mp4#t=3,1",Hi', "line 2: it ends at 1 s"),
        ("a.csv", "a.mp4,1,2,Hi", "Add a header such as video,start"),
        ("a.json", "[[1]]", "record 1: no video is named"),
    ],
)
def test_a_fault_names_its_file_and_place(tmp_path, name, text, message):
    with pytest.raises(UserError, match=f"{name}.* {message}"):
        read(tmp_path, name, text)


def test_a_span_reads_back_from_its_name():
    for span in (ClipSpan("a b#1.mp4"), ClipSpan("x/a.mp4", 0.0, 100.0), ClipSpan("a.mp4", 10.5, 20.125)):
        assert ClipSpan.of(str(span)) == span


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickled_arrays_read_back(tmp_path, protocol):
    block = np.arange(24, dtype=">i4").reshape(2, 3, 4)
    arrays = [block, block.T, block[..., ::-1], block.astype("u1").transpose(1, 0, 2), block.astype("f4").T]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"arrays": arrays}, protocol))
    np.testing.assert_equal(read_pickled_arrays(tmp_path / "a.pkl"), {"arrays": arrays})


def write_pickles(folder, lengths=(3, 40), tokens=lambda ids: {"tokens": ids}):
    for number, length in enumerate(lengths):
        (clip := folder / "clips" / str(number)).mkdir(parents=True)
        frames = np.zeros((length, 4, 4, 3), np.uint8)
        frames[..., 0] = np.arange(length)[:, None, None]
        (clip / "video_input.pkl").write_bytes(pickle.dumps(frames))
        (clip / "text_input.pkl").write_bytes(pickle.dumps(tokens(np.array([49406, 5, 49407, 0, 0]))))
    (folder / "log.json").write_text(json.dumps({"train": [f"clips\\{n}" for n in range(len(lengths))], "test": []}))
    return str(folder / "log.json")


@pytest.mark.parametrize("tokens", [lambda ids: ids, lambda ids: (ids, ids * 0, ids * 0)])
def test_the_layout_of_2023_and_clips_of_any_length(tmp_path, tokens):
    clips = open_clips(write_pickles(tmp_path, tokens=tokens), "rgb").split("train")
    assert clips.tokens(None, 77)["ids"].tolist() == [[49406, 5, 49407]] * 2 and np.isnan(clips.entity_sizes).all()
    assert clips.frames(0, 6)[:, 0, 0, 0].tolist() == [0, 0, 1, 1, 2, 2]
    assert clips.frames(1, 16)[:, 0, 0, 0].tolist() == list(range(0, 32, 2))
    reversed_clips = open_clips(str(tmp_path), "bgr").split("train")
    np.testing.assert_equal(reversed_clips.frames(1, 4), clips.frames(1, 4)[..., ::-1])
    assert reversed_clips.fingerprint != clips.fingerprint


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("video_input.pkl", None, "is missing"),
        ("video_input.pkl", pickle.dumps(np.zeros((4, 4, 4, 3))), "does not hold uint8 frames"),
        ("video_input.pkl", pickle.dumps(np.zeros((4, 8, 4, 3), np.uint8)), "has frames of"),
        ("video_input.pkl", pickle.dumps(np.zeros((4, 4, 4, 3), np.uint8))[:-40], "is truncated"),
        ("text_input.pkl", pickle.dumps({"text": "a cow"}), "holds no row of token ids"),
        ("text_input.pkl", pickle.dumps(print), "wants to run builtins.print"),
        ("size.json", b'["big"]', "is not a JSON list of numbers"),
    ],
)
def test_a_fault_in_the_pickles_names_its_file(tmp_path, file, content, message):
    log, path = write_pickles(tmp_path), tmp_path / "clips" / "1" / file
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(UserError, match=f"1/{file} .*{message.removeprefix('is ')}"):
        open_clips(log, "bgr").split("train")


def test_the_order_of_colours_must_be_stated(tmp_path):
    with pytest.raises(UserError, match=r"--config\.data\.channels=bgr"):
        open_clips(write_pickles(tmp_path), None)


def test_data_of_another_kind_is_named_as_that(make_clips, make_dataset):
    for opened in (open_corpus, open_posts):
        with pytest.raises(UserError, match="holds video clips"):
            opened(make_clips())
    with pytest.raises(UserError, match="not clips"):
        open_clips(make_dataset(), None)


def test_a_learnt_tokeniser_is_always_the_same_and_reads_back_in_both_forms(tmp_path):
    texts = ["the cow eats the grass", "a cow's café", "grass, then more grass"] * 2
    learnt = learn_clip_pairs(texts)
    assert learnt == learn_clip_pairs(texts) and len(learnt.encode(["grass"], 77)[0]) == 3
    learnt.save(tmp_path / "hub")
    merges = "\n".join(["a header", *map(" ".join, learnt.merges)])
    (tmp_path / OPENAI_MERGES).write_bytes(gzip.compress(merges.encode()))
    assert (
        load_tokenizer(str(tmp_path / "hub"), ClipPairs)
        == load_tokenizer(str(tmp_path / OPENAI_MERGES), ClipPairs)
        == learnt
    )
    with pytest.raises(UserError, match="not a BART vocabulary"):
        load_tokenizer(str(tmp_path / "hub"), BytePairs)

    (ids,) = learnt.encode(["Café <|endoftext|> 苦 \ud800"], 77)
    assert ids.count(len(learnt) - 1) == 1 and learnt.decode(ids).startswith("café <| endoftext |> 苦")
