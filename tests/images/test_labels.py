"""Files of class names, as people have them."""

import pytest

import anydnn
from anydnn.images import read_labels

NAMES = ["cat", "sea lion", "no"]


@pytest.fixture
def read(tmp_path):
    def read(suffix, text, classes=None, encoding="utf-8"):
        (path := tmp_path / f"labels.{suffix}").write_text(text, encoding)
        return read_labels(path, classes)

    return read


@pytest.mark.parametrize("classes", [None, 3])
@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("json", '["cat", "sea lion", "no"]'),
        ("json", '{"2": "no", "0": "cat", "1": "sea lion"}'),
        ("json", '{"1": "cat", "2": "sea lion", "3": "no"}'),
        ("json", '{"no": 2, "cat": 0, "sea lion": 1}'),
        ("json", '{"no": "3", "cat": "1", "sea lion": "2"}'),
        ("json", '{"size": 8, "label2id": {"no": 2, "cat": 0, "sea lion": 1}}'),
        ("json", '{"classes": ["cat", "sea lion", "no"]}'),
        ("json", '{"0": ["n01", "cat"], "1": ["n02", "sea lion"], "2": ["n03", "no"]}'),
        ("json", '{"n00000003": "no", "n00000001": "cat", "n00000002": "sea lion"}'),
        ("json", '[{"id":3,"name":"no"}, {"id":1,"name":"cat"}, {"id":2,"name":"sea lion"}]'),
        ("yaml", "path: ../data  # root\nnames:\n  0: cat\n  2: no\n  1: sea lion\n"),
        ("yml", "nc: 3\nnames: ['cat', sea lion, no]\nroboflow:\n  version: 1\n"),
        ("yaml", "- cat\n- sea lion\n- no\n"),
        ("txt", "cat\r\n\r\nsea lion \r\nno"),
        ("txt", "cat, sea lion, no\n"),
        ("txt", "# the classes\n0 cat\n1 sea lion\n2 no\n"),
        ("txt", "2:no\n0:cat\n1: 'sea lion'\n"),
        ("txt", "1. cat\n2. sea lion\n3. no\n"),
        ("txt", "id\tname\n0\tcat\n1\tsea lion\n2\tno\n"),
        ("txt", "sea lion 1\ncat 0\nno 2\n"),
        ("txt", "n01440764 cat\nn01443537 sea lion\nn01484850 no\n"),
        ("txt", "{0: 'cat',\n 1: 'sea lion',\n 2: \"no\"}"),
        ("txt", '["cat", "sea lion", "no"]'),
        ("csv", "My classes,\n,\nid,name\n0,cat\n1,sea lion\n2,no\n"),
        ("csv", 'name;id\n"cat";0\n"sea lion";1\n"no";2\n'),
        ("csv", "index,mid,display_name\n0,/m/1,cat\n1,/m/2,sea lion\n2,/m/3,no\n"),
        ("csv", "id,name,class colour\n0.0,cat,red\n1.0,sea lion,\n2.0,no,blue\n"),
        ("csv", "label,images\ncat,120\nsea lion,80\nno,95\n"),
        ("csv", "nr,dyr\n1,cat\n2,sea lion\n3,no\n"),
        ("csv", '"cat","sea lion","no"\n'),
    ],
)
def test_every_form_gives_the_same_names(read, suffix, text, classes):
    assert read(suffix, text, classes) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ["1 star", "2 stars", "3 stars"],
        ["Grade 0", "Grade 1", "Grade 2"],
        ["20 km/h", "30 km/h", "7 up"],
        ["1 cent", "2 euros", "5 dollars"],
        ["0-2", "3-9", "10-19"],
        ["2", "0", "1"],
        ["label", "bottle", "cap"],
        ["[PAD]", "#", "tench, Tinca tinca"],
        ["n01440764", "n01443537", "n01484850"],
    ],
)
def test_names_that_only_look_like_more_stay_whole(read, names):
    assert read("txt", "\n".join(names), 3) == names


def test_the_models_count_settles_what_is_left_out(read):
    assert read("json", '{"1": "cat", "2": "dog"}', 3) == ["class 0", "cat", "dog"]
    assert read("txt", "0 cat\n1 dog\n3 eel", 4) == ["cat", "dog", "class 2", "eel"]
    assert read("txt", "Classes\n0 cat\n1 dog", 3) == ["cat", "dog"]
    assert read("csv", "Class name\ncat\ndog", 2) == ["cat", "dog"]
    assert read("txt", "background\nn01440764 tench, Tinca", 2) == ["background", "tench, Tinca"]


def test_json_may_be_utf_16(read):
    assert read("json", '["blå", "b"]', encoding="utf-16") == ["blå", "b"]


@pytest.mark.parametrize(
    ("suffix", "text", "cause"),
    [
        ("json", '{"cat": 0, "dog": 0}', "two names have the number 0"),
        ("json", '{"cat": 0, "dog": 5}', "run from 0 to 5, but no name has 1"),
        ("json", '{"1": 0, "2": 1}', "both its keys and its values could be the numbers"),
        ("json", '[{"name": "cat"}]', "lacks 'id'"),
        ("txt", "0 cat\n1 dog\n1 eel", "two names have the number 1"),
        ("txt", "n02119789 1 kit_fox\nn02100735 2 setter", "give different orders"),
        ("csv", "0,cat,red\n1,dog,blue", "several columns could be the names"),
        ("yaml", "train: images\nnc: 2", "needs a list under `names`"),
        ("yaml", "names: [cat", "is not valid YAML"),
        ("yaml", "names: [[[cat]]]", "a name must be text"),
    ],
)
def test_a_file_that_leaves_doubt_gets_the_cause(read, suffix, text, cause):
    with pytest.raises(anydnn.InputError, match=cause):
        read(suffix, text, 3)
