"""If a list can be read in two ways, the user gets an error that says how to settle it."""

import csv
import io
import re
import warnings

import pytest
import webdataset as wds
from hypothesis import given
from hypothesis import strategies as st

import pipeline as wp
from tests.support.data import TABLE, assert_balanced, plain, take

PATH_FIRST, CAPTION_FIRST = ["path", "text"], ["text", "path"]
FILLER = "".join(
    f"{number}.jpg\tplain\n" for number in range(100)
)  # more lines than detection reads


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("lists") / "list.txt"


def listed(path, text, fields=None, **options):
    path.write_text(text, newline="")
    return wds.DataPipeline(wp.shards(path, passes=1), wp.read_records(fields, **options))


def read(path, text, fields=None, **options):
    """Returns the rows, and the text of all warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        records = list(listed(path, text, fields, **options))
    rows = [[value for name, value in r.items() if not name.startswith("__")] for r in records]
    return rows, " ".join(str(warning.message) for warning in caught)


# (the list's text, its fields, its expected last rows)
UNAMBIGUOUS = [
    ("1girl, solo\ta.jpg\na dog, wet\tb.jpg\n", CAPTION_FIRST, [["a dog, wet", "b.jpg"]]),
    ("1girl,solo\ta.jpg\n", CAPTION_FIRST, [["1girl,solo", "a.jpg"]]),
    ("a.jpg#;#a cat, asleep\ndog, wet.jpg#;#a dog\n", PATH_FIRST, [["dog, wet.jpg", "a dog"]]),
    ("a.jpg,x|y; z\n", PATH_FIRST, [["a.jpg", "x|y; z"]]),
    ("a.jpg,a\tcat\nb.jpg,a dog\n", PATH_FIRST, [["a.jpg", "a\tcat"], ["b.jpg", "a dog"]]),
    ('a.jpg,"a dog, asleep"\n', PATH_FIRST, [["a.jpg", "a dog, asleep"]]),
    ('"a.jpg","a dog"\n', PATH_FIRST, [["a.jpg", "a dog"]]),
    ('a.jpg,"a dog"\nb.jpg,"a cat"\n', PATH_FIRST, [["b.jpg", "a cat"]]),
    ('a.jpg,"two\nlines, here"\n', PATH_FIRST, [["a.jpg", "two\nlines, here"]]),
    ('a.jpg#;#"a dog, asleep"\n', PATH_FIRST, [["a.jpg", '"a dog, asleep"']]),
    ("a.jpg,a\tcat\n", PATH_FIRST, [["a.jpg", "a\tcat"]]),
    ('path\ttext\na.jpg\t"Night" by a painter\n', None, [["a.jpg", '"Night" by a painter']]),
    (f'path\ttext\n{FILLER}a.jpg\t"Night" by him\n', None, [["a.jpg", '"Night" by him']]),
    ('path,text\nb.jpg,"A" b\na.jpg,"x, y"\n', None, [["b.jpg", '"A" b'], ["a.jpg", "x, y"]]),
    ('key,text\ncat,"A cat.\nIt sleeps, too."\n', None, [["cat", "A cat.\nIt sleeps, too."]]),
    ('path\ttext\na.jpg\t"12"" tall"\nb.jpg\t"x, y"\n', None, [["b.jpg", "x, y"]]),
    ('path,text\na.jpg,12" pizza\nb.jpg,"x, y"\n', None, [["b.jpg", "x, y"]]),
    ("Target:FILE,Prompt\nimages/a.jpg,a cat, asleep\n", None, [["images/a.jpg", "a cat, asleep"]]),
    ("Target:FILE,Prompt\na.jpg,1girl,solo\n", ["Prompt"], [["1girl,solo"]]),
    ("path,width,text\na.jpg,8,a cat, asleep\n", None, [["a.jpg", 8, "a cat, asleep"]]),
    (
        'text,path\n"two, x\nlines",a.jpg\n"a\nb",b.jpg\n',
        None,
        [["two, x\nlines", "a.jpg"], ["a\nb", "b.jpg"]],
    ),
    ("File Name,What it shows\ndata/0.bin,Image\n", None, [["data/0.bin", "Image"]]),
    ("http://h/0?w=1,2\ta cat, asleep\n", PATH_FIRST, [["http://h/0?w=1,2", "a cat, asleep"]]),
    ("a cat\tdog, wet.jpg\n", CAPTION_FIRST, [["a cat", "dog, wet.jpg"]]),
    ("Bild, Breite, Motiv\na.jpg, 8, x\n", None, [["a.jpg", "8", "x"]]),
    ("Bild;Motiv\na.jpg;1,2,3,4\n", None, [["a.jpg", "1,2,3,4"]]),
    ("foo;bar\nx;1,2,3,4\n", None, [["x", "1,2,3,4"]]),
    ("sha256,nsfw_prob\nab12,0.1\ncd34,0.2\n", None, [["cd34", "0.2"]]),
    ("Scores\nuid\taesthetic\nk1\t5.5\n", None, [["k1", "5.5"]]),
    ("Photo Name,Shot By,Year Taken\na.jpg,Ann,2020\n", None, [["a.jpg", "Ann", "2020"]]),
    ("Export, v2, final\npath\ttext\na.jpg\tx, y, z\n", None, [["a.jpg", "x, y, z"]]),
    ('prompt\n"a cat, asleep"\na dog, wet\n', ["prompt"], [["a cat, asleep"], ["a dog, wet"]]),
    ('"Hello, world"\n', ["prompt"], [['"Hello, world"']]),
    ('path,text\na.jpg,"Night"\n', None, [["a.jpg", "Night"]]),
    ("label,text\nimage,\ntext,a cat\n", None, [["image", ""], ["text", "a cat"]]),
    ("path,text,in,out\na.jpg,x,path,text\n", None, [["a.jpg", "x", "path", "text"]]),
    ('{"Width": "wide", "width": 8}\n', None, [["wide", 8]]),
    ('{"Width": 8, "WIDTH": 9}\n', None, [[8, 9]]),
]


@pytest.mark.parametrize(("text", "fields", "last"), UNAMBIGUOUS)
def test_where_one_reading_fits_it_is_used_without_a_warning(path, text, fields, last):
    rows, warned = read(path, text, fields)
    assert rows[-len(last) :] == last and not warned


STRAY = 'a.jpg\tx\nb.jpg\t"Cut off title\nc.jpg\ty\nd.jpg\ta pizza, 12"\ne.jpg\tz\n'


@pytest.mark.parametrize("before", ["", FILLER], ids=["at the top", "far down"])
@pytest.mark.parametrize("delimiter", "\t,")
def test_records_between_two_stray_quotes_are_not_swallowed(path, before, delimiter):
    text = f"path\ttext\n{before}{STRAY}".replace("\t", delimiter)
    with pytest.raises(wp.PipelineError, match=r"Cut off title.*quoting="):
        read(path, text)
    rows, warned = read(path, text, quoting=False)
    assert [row[1] for row in rows[-5:]] == ["x", '"Cut off title', "y", 'a pizza, 12"', "z"]
    assert not warned
    merged, warned = read(path, text, quoting=True)
    assert len(merged) == len(rows) - 2 and not warned


@pytest.mark.parametrize("delimiter", [",", ", ", "\t"])
@pytest.mark.parametrize("ending", [".jpg", ""], ids=["files", "keys"])
def test_stray_quotes_swallow_no_row_of_a_list_that_is_otherwise_csv(path, delimiter, ending):
    rows = [("a", '"a ""quoted"" word"'), ("b", '"Cut off'), ("c", "x"), ("d", 'a pizza, 12"')]
    lines = [f"{key}{ending}{delimiter}{text}\n" for key, text in rows]
    with pytest.raises(wp.PipelineError, match=r"line 3: .*Cut off.*quoting="):
        read(path, f"key{delimiter}text\n{''.join(lines)}")


@pytest.mark.parametrize(
    ("text", "fields", "settled", "first"),
    [
        ("a.gif\ta cat\nb.gif\ta dog\n", None, {"fields": PATH_FIRST}, ["a.gif", "a cat"]),
        ("http://h/a\tcat\nhttp://h/b\tdog\n", None, {"fields": PATH_FIRST}, ["http://h/a", "cat"]),
        ("n01440764\tcat\nn01443537\tdog\n", None, {"fields": PATH_FIRST}, ["n01440764", "cat"]),
        ("a.cr9,cat\nb.cr9,dog\n", None, {"fields": PATH_FIRST}, ["a.cr9", "cat"]),
        ("a.jpg,cat\nfoo,bar\nb.jpg,dog\n", None, {"fields": PATH_FIRST}, ["a.jpg", "cat"]),
        ("http://h/0?w=1,2;cat\n", PATH_FIRST, {"delimiter": ";"}, ["http://h/0?w=1,2", "cat"]),
        ("k1,a|b\nk2,c|d\n", PATH_FIRST, {"delimiter": "|"}, ["k1,a", "b"]),
        ("1girl, solo|a.jpg\n", CAPTION_FIRST, {"delimiter": "|"}, ["1girl, solo", "a.jpg"]),
        ("k1|a photo, 2020\n", PATH_FIRST, {"delimiter": "|"}, ["k1", "a photo, 2020"]),
        ("ant,no\nbee,no\ncat,4\ndog,4\n", None, {"header": True}, ["bee", "no"]),
        ("URL,Caption\na.jpg,x\n", PATH_FIRST, {"header": False}, ["URL", "Caption"]),
        ("path,2020\na.jpg,x\n", None, {"header": True}, ["a.jpg", "x"]),
        ("path,text\na.jpg,1girl,solo\n", None, {"quoting": False}, ["a.jpg", "1girl,solo"]),
        ("path,title,text\na.jpg,A, b,c\n", None, {"quoting": False}, ["a.jpg", "A", "b,c"]),
        ('path\ttext\na.jpg\t"Cut off\n', None, {"quoting": False}, ["a.jpg", '"Cut off']),
        ('path\ttext\na.jpg\t"Night"\n', None, {"quoting": False}, ["a.jpg", '"Night"']),
        ('a.jpg\t"Night"\n', PATH_FIRST, {"quoting": True}, ["a.jpg", "Night"]),
        ('a.jpg,"Night"\nb.jpg,12" tall\n', PATH_FIRST, {"quoting": False}, ["a.jpg", '"Night"']),
        ('path,text\na.jpg,"Day"\nb.jpg,"A" b\n', None, {"quoting": False}, ["a.jpg", '"Day"']),
        ('path\ttext\na.jpg\t"Cut\nb.jpg\tx\n', None, {"quoting": False}, ["a.jpg", '"Cut']),
        ("cat\ta small cat\ndog\ta dog\n", None, {"header": True}, ["dog", "a dog"]),
        ("odd one\tcat\na.jpg\tdog\n", PATH_FIRST, {"header": False}, ["odd one", "cat"]),
        ("a.jpg,cat,\nb.jpg,dog,\n", PATH_FIRST, {"quoting": False}, ["a.jpg", "cat,"]),
        ("a.jpg,cat,\nb.jpg,dog,\n", PATH_FIRST, {"fields": [*"abc"]}, ["a.jpg", "cat", ""]),
    ],
)
def test_where_no_guess_is_safe_an_error_names_the_argument(path, text, fields, settled, first):
    with pytest.raises(wp.PipelineError, match=rf"line \d: .*{next(iter(settled))}="):
        read(path, text, fields)
    assert read(path, text, **{"fields": fields} | settled)[0][0] == first


CAPTIONS = st.lists(st.text('ab ,;|"\t\n', max_size=8).map(str.strip), min_size=1, max_size=6)


@given(CAPTIONS, st.sampled_from(",\t;"), st.booleans(), st.sampled_from([0, 1]))
def test_what_the_csv_module_writes_is_read_correctly(path, captions, delimiter, header, quote_all):
    rows = [[f"{number}.jpg", caption] for number, caption in enumerate(captions)]
    writer = csv.writer(output := io.StringIO(), delimiter=delimiter, quoting=quote_all)
    writer.writerows([PATH_FIRST] * header + rows)
    assert read(path, output.getvalue(), PATH_FIRST, delimiter=delimiter) == (rows, "")


@given(CAPTIONS, st.booleans())
def test_plain_lines_are_read_as_written_or_the_user_is_told(path, captions, header):
    rows = [[f"{number}.jpg", " ".join(text.split())] for number, text in enumerate(captions)]
    text = "".join("\t".join(row) + "\n" for row in [PATH_FIRST] * header + rows)
    assert read(path, text, PATH_FIRST, quoting=False) == (rows, "")
    try:
        found, warned = read(path, text, PATH_FIRST)
    except wp.PipelineError as error:
        found, warned = None, str(error)
    looks_like_csv = '""' in text or sum(row[1][:1] == row[1][-1:] == '"' for row in rows) > 1
    assert found == rows or "quoting=" in warned or looks_like_csv


@pytest.mark.parametrize(
    ("text", "quoting"),
    [
        (STRAY, False),
        (STRAY, True),
        ('a.jpg\t"two\nlines"\n' * 3, None),
        ('a.jpg\t"Night" by him\nb.jpg\t"A" b\n', None),
    ],
)
def test_held_records_come_back_as_they_were_read(path, text, quoting):
    data = listed(path, f"path\ttext\n{text}", quoting=quoting).compose(wp.shuffle(3))
    expected = plain(list(wp.Loader(data)))
    for step in range(len(expected)):
        take(loader := wp.Loader(data), step)
        (resumed := wp.Loader(data)).load_state_dict(loader.state_dict())
        assert plain(list(resumed)) == expected[step:]


@pytest.mark.parametrize("unknown", ["", "NaN", "nan", "-1", "-1.0", "NULL", "#N/A"])
def test_an_unknown_size_becomes_none(path, unknown):
    texts = [f"path,width,height\na.jpg,{unknown},8\nb.jpg,8,8\n"]
    if unknown in ("NaN", "-1"):
        texts.append(f'{{"width": {unknown}, "height": 8}}\n{{"width": 8, "height": 8}}')
    for text in texts:
        assert [record["width"] for record in listed(path, text)] == [None, 8]
        loader = wp.Loader(listed(path, text).compose(wp.bucket(TABLE, 1, skip_unsized=True)))
        assert len(list(loader)) == 1 and assert_balanced(loader)["dropped"] == {"unsized": 1}


@pytest.mark.parametrize(
    ("text", "fields", "rows", "message"),
    [
        ("path,width\na.jpg,8\nb.jpg,8\nTotal,16\n", None, 3, "'Total' as its path"),
        ("path,unit\n,px\na.jpg,8\nb.jpg,8\n", None, 3, "totals or units"),
    ],
)
def test_what_a_spreadsheet_adds_causes_a_warning(path, text, fields, rows, message):
    found, warned = read(path, text, fields)
    assert len(found) == rows and re.search(message, warned)


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("Training images, March\npath,text\na.jpg,a cat\n", None),
        ("export_2024.csv\npath,text\na.jpg,a cat\n", None),
        ("Exported by,Ann\n,\npath,text\na.jpg,a cat\n", PATH_FIRST),
        ("sep=,\na.jpg,a cat\n", PATH_FIRST),
        ("Training images\na.jpg#;#a cat\n", PATH_FIRST),
        ('// exported\n{"path": "a.jpg", "text": "a cat"}\n', None),
    ],
)
def test_a_clear_title_is_skipped_without_a_warning(path, text, fields):
    assert read(path, text, fields) == ([["a.jpg", "a cat"]], "")


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("a.jpg,a cat\npath,text\nz.jpg,a dog\n", PATH_FIRST),  # sorted with its header
        ("ant,small\nkey,text\nzebra,large\n", ["key", "text"]),
        ("a.jpg\nb.jpg\ta dog\n", PATH_FIRST),
        ('"two\nlines",a.jpg\n', CAPTION_FIRST),
    ],
)
def test_a_record_is_never_skipped_as_a_title(path, text, fields):
    with pytest.raises(wp.PipelineError, match=r"line 1: .* is a title or a record"):
        read(path, text, fields)


@pytest.mark.parametrize("title", ["Export, March", "Exported by,Ann", "Exported,2024"])
@pytest.mark.parametrize("fields", [None, PATH_FIRST])
@pytest.mark.parametrize("name", ["{}.jpg", "n0144076{}", "00000000{}"])
def test_a_title_of_two_cells_is_neither_a_header_nor_a_record(path, title, fields, name):
    rows = "".join(f"{name.format(number)},a cat\n" for number in range(3))
    with pytest.raises(wp.PipelineError, match=r"line 1: .*header="):
        read(path, f"{title}\n{rows}", fields)


def test_a_quoted_cell_may_be_longer_than_the_csv_module_allows(path):
    caption = "x, " * 70_000 + "y"
    path.write_text(f'path,caption\na.jpg,"{caption}"\n')
    (record,) = wds.DataPipeline(wp.shards(path, passes=1), wp.read_records())
    assert record["caption"] == caption


def test_columns_named_like_our_own_fields_are_kept(path):
    data = listed(path, '{"__key__": "mine", "__url__": "0.tar"}\n' * 2).compose(wp.shuffle(2))
    (first,) = take(loader := wp.Loader(data), 1)
    (resumed := wp.Loader(data)).load_state_dict(loader.state_dict())
    found = [(s["__key__"], s["original_key"], s["original_url"]) for s in (first, *resumed)]
    assert sorted(found) == [(f"list.txt:{row}", "mine", "0.tar") for row in (0, 1)]
    with pytest.raises(wp.PipelineError, match="both __key__ and original_key"):
        read(path, '{"__key__": "a", "original_key": "b"}')


def test_a_run_that_stopped_at_a_quote_goes_on_with_the_argument(path):
    text = f"path\ttext\n{FILLER}{STRAY}"
    seen = take(stopped := wp.Loader(listed(path, text).compose(wp.shuffle(5))), 50)
    data = wds.DataPipeline(wp.shards(path, passes=1), wp.read_records(quoting=False))
    resumed = wp.Loader(data.compose(wp.shuffle(5)))
    resumed.load_state_dict(stopped.state_dict(), strict=False)
    assert sorted(s["path"] for s in (*seen, *resumed)) == sorted(s["path"] for s in data)


def test_a_state_whose_delimiter_was_detected_loads_with_any(path):
    text = f"path\ttext\n{FILLER}"
    take(stopped := wp.Loader(listed(path, text)), 99)
    source = wp.shards(path, passes=1)
    resumed = wp.Loader(wds.DataPipeline(source, wp.read_records(delimiter="\t")))
    resumed.load_state_dict(stopped.state_dict())
    assert [sample["path"] for sample in resumed] == ["99.jpg"]
    with pytest.raises(wp.PipelineError, match="delimiter was"):
        stopped.load_state_dict(resumed.state_dict())
