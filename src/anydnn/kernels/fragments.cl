// How the tensor cores' fragments map to an accessor's vectors.
//
// A thread's totals are pairs of columns, 8 apart. Where each column has a line of its own, the lines
// are dealt so that four such pairs are 8 neighbours, which an accessor takes as one vector.
#define COLUMN_OF_LINE(line) ((line) / 32 * 32 + (line) % 8 / 2 * 8 + (line) % 32 / 8 * 2 + (line) % 2)
#define NEIGHBOURS(type, t) (type)((t)[0], (t)[1], (t)[4], (t)[5], (t)[8], (t)[9], (t)[12], (t)[13])
