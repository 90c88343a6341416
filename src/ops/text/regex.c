// A pattern is parsed to a tree, and the tree is laid out as an automaton from its end backwards,
// so that each state knows what follows it. Matching keeps the set of all the states that the text
// so far can reach. Nothing is captured, so a lazy repeat is the same as a greedy one.
#include "ops/text/regex.h"

#include <string.h>

#include "ops/text/unicode.h"

enum { MOST_REPEATS = 1000, MOST_DEPTH = 200, MOST_STATES = 1 << 20, NO_CHARACTER = -1 };

// ---- Sets of characters ----

typedef struct range {
    int32_t low, high;
} range;

typedef struct character_set {
    TN_VECTOR(range) ranges;
    bool negated, ignores_case;
} character_set;

// Each class is pairs of a first and a last character, in order. A first \1 stands for \0.
static const struct {
    const char *name, *pairs;
} classes[] = {
    {"d", "09"},           {"s", "\t\n\f\r  "}, {"w", "09AZ__az"},   {"alnum", "09AZaz"},
    {"alpha", "AZaz"},     {"ascii", "\1\177"}, {"blank", "\t\t  "}, {"cntrl", "\1\37\177\177"},
    {"digit", "09"},       {"graph", "!~"},     {"lower", "az"},     {"print", " ~"},
    {"punct", "!/:@[`{~"}, {"space", "\t\r  "}, {"upper", "AZ"},     {"word", "09AZ__az"},
    {"xdigit", "09AFaf"},
};

static bool in_ranges(const character_set *set, int32_t c) {
    for (int i = 0; i < set->ranges.count; i++)
        if (c >= set->ranges.items[i].low && c <= set->ranges.items[i].high) return true;
    return false;
}

static bool in_set(const character_set *set, int32_t c) {
    bool found = in_ranges(set, c);
    for (int upper = 0; !found && set->ignores_case && upper < 2; upper++)
        found = in_ranges(set, tn_change_case(c, upper));
    return found != set->negated && c < TN_STRAY_BYTE;
}

// ---- Parsing ----

typedef enum kind { CHARACTER, BOUNDARY, SEQUENCE, CHOICE, REPEAT, ACCEPT } kind;

typedef struct term {
    kind kind;
    character_set set;
    int32_t boundary; // ^ and $ for lines; A and z for the text; b and B for words
    TN_VECTOR(struct term *) parts;
    int least, most; // `most` is -1 for no limit
} term;

enum { IGNORE_CASE = 1, MANY_LINES = 2, DOT_TAKES_ALL = 4 };

typedef struct parser {
    tn_ir *ir;
    tn_string pattern, rest;
    unsigned flags;
    bool quoting; // between \Q and \E
} parser;

static _Noreturn void reject(const parser *p, const char *fault) {
    enum { LONGEST_SHOWN = 200 };
    bool is_long = p->pattern.length > LONGEST_SHOWN;
    tn_fail(p->ir, "the pattern '%.*s%s' has %s, at byte %zu",
            is_long ? LONGEST_SHOWN : (int)p->pattern.length, p->pattern.bytes,
            is_long ? "..." : "", fault, p->pattern.length - p->rest.length);
}

static bool comes(const parser *p, const char *text) {
    return p->rest.length >= strlen(text) && !memcmp(p->rest.bytes, text, strlen(text));
}

static bool take(parser *p, const char *text) {
    if (!comes(p, text)) return false;
    p->rest = (tn_string){p->rest.bytes + strlen(text), p->rest.length - strlen(text)};
    return true;
}

static int32_t next(parser *p) {
    if (!p->rest.length) reject(p, "an early end");
    return tn_take_character(&p->rest);
}

// Up to `most` digits; -1 if there are none.
static int32_t take_number(parser *p, int base, int most) {
    int32_t number = -1;
    for (; most && p->rest.length; most--) {
        int c = (unsigned char)*p->rest.bytes, letter = (c | ' ') - 'a';
        int digit = c >= '0' && c <= '9' ? c - '0' : letter >= 0 ? letter + 10 : base;
        if (digit >= base) break;
        number = (number < 0 ? 0 : number * base) + digit;
        next(p);
    }
    return number;
}

static term *new_term(const parser *p, kind kind) {
    term *t = TN_NEW(p->ir->arena, term, 1);
    t->kind = kind;
    t->set.ignores_case = p->flags & IGNORE_CASE;
    return t;
}

static void add_range(const parser *p, character_set *set, int32_t low, int32_t high) {
    TN_PUSH(p->ir->arena, set->ranges, (range){low, high});
}

static void add_class(const parser *p, character_set *set, const char *pairs, bool negated) {
    int32_t gap = 0;
    for (; *pairs; gap = pairs[1] + 1, pairs += 2) {
        int32_t low = pairs[0] == 1 ? 0 : pairs[0];
        add_range(p, set, negated ? gap : low, negated ? low - 1 : pairs[1]);
    }
    if (negated) add_range(p, set, gap, TN_STRAY_BYTE - 1);
}

// \d and its like; and inside brackets, [:digit:] and its like.
static bool take_class(parser *p, character_set *set, bool in_brackets) {
    if (comes(p, "\\p") || comes(p, "\\P") || comes(p, "\\C")) {
        tn_error(TN_UNSUPPORTED, "Tenon's patterns lack \\C and the Unicode classes \\p and \\P");
        tn_note_origin(p->ir->origin);
        tn_reraise(TN_UNSUPPORTED);
    }
    if (!comes(p, "\\") && !(in_brackets && comes(p, "[:"))) return false;
    for (int i = 0; i < 2 * TN_COUNT(classes); i++) {
        const char *name = classes[i / 2].name;
        bool negated = i % 2;
        const char *spelling =
            name[1] ? tn_format(p->ir->arena, "[:%s%s:]", negated ? "^" : "", name)
                    : tn_format(p->ir->arena, "\\%c", negated ? name[0] - ' ' : name[0]);
        if (!take(p, spelling)) continue;
        add_class(p, set, classes[i / 2].pairs, negated);
        return true;
    }
    return false;
}

static int32_t take_literal(parser *p) {
    if (!take(p, "\\")) return next(p);
    int32_t c;
    if (take(p, "x{")) {
        c = take_number(p, 16, 6);
        if (c < 0 || c >= TN_STRAY_BYTE || !take(p, "}")) reject(p, "a bad character code");
        return c;
    }
    bool hexadecimal = take(p, "x"), zero = comes(p, "0");
    size_t before = p->rest.length;
    c = hexadecimal ? take_number(p, 16, 2) : take_number(p, 8, 3);
    if (before - p->rest.length >= 2 || (zero && !hexadecimal)) return c;
    if (hexadecimal || c >= 0) reject(p, "a bad character code or a back reference");
    c = next(p);
    for (const char *pair = "a\af\fn\nr\rt\tv\v"; *pair; pair += 2)
        if (c == pair[0]) return pair[1];
    if (c >= 0x80 || (c >= '0' && c <= '9') || ((c | ' ') >= 'a' && (c | ' ') <= 'z'))
        reject(p, "an unknown escape");
    return c;
}

static void parse_brackets(parser *p, character_set *set) {
    set->negated = take(p, "^");
    do {
        if (take_class(p, set, true)) continue;
        int32_t low = take_literal(p),
                high = !comes(p, "-]") && take(p, "-") ? take_literal(p) : low;
        if (high < low) reject(p, "a range that runs backwards");
        add_range(p, set, low, high);
    } while (!take(p, "]"));
}

static term *parse_choice(parser *p, int depth);

// After "(?". Returns whether a group follows; if not, the flags last to the end of the present
// one.
static bool parse_flags(parser *p) {
    if (!comes(p, "<=") && !comes(p, "<!") && (take(p, "P<") || take(p, "<"))) {
        while (next(p) != '>') continue;
        return true;
    }
    for (bool clears = false;;) {
        int32_t c = next(p);
        if (c == ':' || c == ')') return c == ':';
        unsigned flag = c == 'i'   ? IGNORE_CASE
                        : c == 'm' ? MANY_LINES
                        : c == 's' ? DOT_TAKES_ALL
                                   : 0;
        if (!flag && c != 'U' && c != '-') reject(p, "a kind of group that RE2 lacks");
        clears |= c == '-';
        p->flags = clears ? p->flags & ~flag : p->flags | flag;
    }
}

static term *parse_group(parser *p, int depth) {
    unsigned outer = p->flags;
    if (take(p, "?") && !parse_flags(p)) return new_term(p, SEQUENCE);
    term *inner = parse_choice(p, depth + 1);
    if (!take(p, ")")) reject(p, "a group that is not closed");
    p->flags = outer;
    return inner;
}

static int32_t take_boundary(parser *p) {
    if (take(p, "^")) return p->flags & MANY_LINES ? '^' : 'A';
    if (take(p, "$")) return p->flags & MANY_LINES ? '$' : 'z';
    for (const char *letter = "AzbB"; *letter; letter++)
        if (take(p, (char[]){'\\', *letter, 0})) return *letter;
    return 0;
}

static term *parse_atom(parser *p, int depth) {
    term *t = new_term(p, CHARACTER);
    p->quoting = p->quoting || take(p, "\\Q");
    if (p->quoting) {
        int32_t c = p->rest.length && !comes(p, "\\E") ? next(p) : NO_CHARACTER;
        add_range(p, &t->set, c, c);
        p->quoting = !take(p, "\\E");
        return c == NO_CHARACTER ? new_term(p, SEQUENCE) : t;
    }
    if (take(p, "(")) return parse_group(p, depth);
    if (comes(p, "*") || comes(p, "+") || comes(p, "?")) reject(p, "a repeat of nothing");
    t->boundary = take_boundary(p);
    if (t->boundary) {
        t->kind = BOUNDARY;
    } else if (take(p, ".")) {
        t->set.negated = true;
        if (!(p->flags & DOT_TAKES_ALL)) add_range(p, &t->set, '\n', '\n');
    } else if (take(p, "[")) {
        parse_brackets(p, &t->set);
    } else if (!take_class(p, &t->set, false)) {
        int32_t c = take_literal(p);
        add_range(p, &t->set, c, c);
    }
    return t;
}

// Braces that hold no counts are literal.
static bool take_counts(parser *p, term *t) {
    t->least = comes(p, "+");
    t->most = comes(p, "?") ? 1 : -1;
    if (take(p, "*") || take(p, "+") || take(p, "?")) return true;
    tn_string start = p->rest;
    if (take(p, "{")) {
        t->least = take_number(p, 10, 9);
        t->most = take(p, ",") ? take_number(p, 10, 9) : t->least;
        if (t->least >= 0 && take(p, "}")) return true;
    }
    p->rest = start;
    return false;
}

static term *parse_repeat(parser *p, int depth) {
    term *atom = parse_atom(p, depth), *t = new_term(p, REPEAT);
    if (p->quoting || !take_counts(p, t)) return atom;
    if (t->least > MOST_REPEATS || t->most > MOST_REPEATS || (t->most >= 0 && t->most < t->least))
        reject(p, "a bad count of repeats");
    take(p, "?");
    TN_PUSH(p->ir->arena, t->parts, atom);
    return t;
}

static term *parse_choice(parser *p, int depth) {
    if (depth > MOST_DEPTH) reject(p, "groups that nest too deeply");
    term *choice = new_term(p, CHOICE);
    do {
        term *sequence = new_term(p, SEQUENCE);
        while (p->rest.length && (p->quoting || !(comes(p, "|") || comes(p, ")"))))
            TN_PUSH(p->ir->arena, sequence->parts, parse_repeat(p, depth));
        TN_PUSH(p->ir->arena, choice->parts, sequence);
    } while (take(p, "|"));
    return choice;
}

// ---- The automaton ----

// A CHOICE goes on to both states without taking a character.
typedef struct state {
    kind kind;
    const term *term;
    int next, other;
} state;

struct tn_regex {
    TN_VECTOR(state) states; // the first accepts
    int start;
    int visits; // to terms while it was laid out
};

static int add_state(const parser *p, tn_regex *regex, state s) {
    TN_PUSH(p->ir->arena, regex->states, s);
    return regex->states.count - 1;
}

// The state that matches t and then goes on to `after`.
static int lay_out(const parser *p, tn_regex *regex, const term *t, int after) {
    if (++regex->visits > MOST_STATES) reject(p, "too many repeats in all");
    int start = after;
    switch (t->kind) {
    case SEQUENCE:
        for (int i = t->parts.count - 1; i >= 0; i--)
            start = lay_out(p, regex, t->parts.items[i], start);
        return start;
    case CHOICE:
        for (int i = 0; i < t->parts.count; i++) {
            int own = lay_out(p, regex, t->parts.items[i], after);
            start = i ? add_state(p, regex, (state){CHOICE, NULL, own, start}) : own;
        }
        return start;
    case REPEAT:
        if (t->most < 0) {
            start = add_state(p, regex, (state){CHOICE, NULL, after, after});
            int body = lay_out(p, regex, t->parts.items[0], start);
            regex->states.items[start].other = body;
        }
        for (int i = t->most < 0 ? t->least : t->most; i > 0; i--) {
            start = lay_out(p, regex, t->parts.items[0], start);
            if (i > t->least) start = add_state(p, regex, (state){CHOICE, NULL, start, after});
        }
        return start;
    default: return add_state(p, regex, (state){t->kind, t, after, 0});
    }
}

const tn_regex *tn_regex_compile(tn_ir *ir, tn_string pattern) {
    parser p = {ir, pattern, pattern, 0, false};
    const term *whole = parse_choice(&p, 0);
    if (p.rest.length) reject(&p, "a group that was not opened");
    tn_regex *regex = TN_NEW(ir->arena, tn_regex, 1);
    regex->start = lay_out(&p, regex, whole, add_state(&p, regex, (state){.kind = ACCEPT}));
    return regex;
}

// ---- Matching ----

static bool is_word(int32_t c) {
    return c == '_' || (c >= '0' && c <= '9') || ((c | ' ') >= 'a' && (c | ' ') <= 'z');
}

static bool lies_between(int32_t boundary, int32_t before, int32_t after) {
    switch (boundary) {
    case 'A': return before == NO_CHARACTER;
    case 'z': return after == NO_CHARACTER;
    case '^': return before == NO_CHARACTER || before == '\n';
    case '$': return after == NO_CHARACTER || after == '\n';
    default: return (is_word(before) != is_word(after)) == (boundary == 'b');
    }
}

// The states to visit at this place in the text, and those to visit at the next.
typedef struct matcher {
    int *now, *later;
    int64_t *visited; // by state: the last place at which it was
    int64_t place;
} matcher;

static bool match(const tn_regex *regex, matcher *m, tn_string text) {
    int count = 1;
    m->later[0] = regex->start;
    for (int32_t before = NO_CHARACTER; count;) {
        int32_t c = text.length ? tn_take_character(&text) : NO_CHARACTER;
        int waiting = count;
        memcpy(m->now, m->later, (size_t)count * sizeof *m->now);
        count = 0;
        m->place++;
        while (waiting) {
            int number = m->now[--waiting];
            const state *s = &regex->states.items[number];
            if (m->visited[number] == m->place) continue;
            m->visited[number] = m->place;
            if (s->kind == ACCEPT && c == NO_CHARACTER) return true;
            if (s->kind == CHARACTER && c != NO_CHARACTER && in_set(&s->term->set, c))
                m->later[count++] = s->next;
            if (s->kind == CHOICE) m->now[waiting++] = s->other;
            if (s->kind == CHOICE ||
                (s->kind == BOUNDARY && lies_between(s->term->boundary, before, c)))
                m->now[waiting++] = s->next;
        }
        before = c;
    }
    return false;
}

void tn_regex_match(const tn_regex *regex, tn_arena *scratch, const tn_string *strings,
                    int64_t count, bool *matches) {
    int states = regex->states.count;
    matcher m = {TN_NEW(scratch, int, 2 * states), TN_NEW(scratch, int, states),
                 TN_NEW(scratch, int64_t, states), 0};
    for (int64_t i = 0; i < count; i++) matches[i] = match(regex, &m, strings[i]);
}
