"""Rows of tokens on disk."""

from concurrent.futures import ThreadPoolExecutor

from anydnn.train.tasks.spool import Spool, padded


def spooled(rows):
    spool = Spool()
    for row in rows:
        spool.append(row)
        assert spool[0].tolist() == rows[0]
    return spool


def test_threads_read_back_what_was_added():
    rows = [[-100, *range(n % 17), n] for n in range(500)]
    spool = spooled(rows)
    with ThreadPoolExecutor(4) as pool:
        assert [x.tolist() for x in pool.map(spool.__getitem__, range(len(spool)))] == rows
    assert spool.lengths.tolist() == list(map(len, rows))


def test_the_digest_tells_where_rows_end():
    one, same, other = (spooled(x).digest() for x in ([[1], [2, 3]], [[1], [2, 3]], [[1, 2], [3]]))
    assert one.tolist() == same.tolist() != other.tolist()


def test_padding():
    assert padded([[1], [2, 3]], 9).tolist() == [[1, 9], [2, 3]]
    assert padded([[1]], 0, 3).tolist() == [[1, 0, 0]]
    assert padded([], 0).shape == (0, 1)
