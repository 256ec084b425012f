"""Made-up questions about data, each with the SQL that answers it."""

from dataclasses import dataclass
from random import Random


@dataclass(frozen=True)
class Table:
    name: str
    numbers: list[str]
    categories: list[str]


CATEGORIES = {
    "city": ["Paris", "Lagos", "Osaka", "Denver", "Lima", "Berlin", "Pune", "Toronto", "Cairo", "New York"],
    "country": ["France", "Kenya", "Japan", "Brazil", "Canada", "India", "Spain", "Norway", "Mexico"],
    "status": ["open", "closed", "pending", "cancelled", "shipped", "active", "overdue", "paid"],
    "category": ["books", "toys", "garden", "sports", "music", "kitchen", "electronics"],
    "department": ["Sales", "Marketing", "Finance", "Support", "Engineering", "Legal"],
    "genre": ["drama", "comedy", "fantasy", "horror", "mystery", "romance"],
    "color": ["red", "blue", "black", "white", "green", "silver"],
}

TABLES = [
    Table("customers", ["age", "balance"], ["city", "country"]),
    Table("users", ["age", "score", "points"], ["country", "city", "status"]),
    Table("orders", ["total", "quantity", "discount"], ["status", "country"]),
    Table("products", ["price", "stock", "weight", "rating"], ["category", "color"]),
    Table("employees", ["salary", "age", "bonus"], ["department", "city"]),
    Table("invoices", ["amount", "tax"], ["status", "country"]),
    Table("payments", ["amount", "fee"], ["status", "country"]),
    Table("students", ["grade", "age"], ["city", "country"]),
    Table("movies", ["rating", "budget", "length"], ["genre", "country"]),
    Table("books", ["price", "rating"], ["genre"]),
    Table("flights", ["distance", "delay", "price"], ["status", "city"]),
    Table("cars", ["price", "mileage"], ["color", "country"]),
    Table("tickets", ["priority", "cost"], ["status", "department"]),
    Table("stores", ["revenue", "profit"], ["city", "country"]),
    Table("projects", ["budget", "duration"], ["status", "department"]),
    Table("players", ["height", "score"], ["country", "city"]),
]

AGGREGATES = {"average": "AVG", "mean": "AVG", "total": "SUM", "highest": "MAX", "maximum": "MAX"}
AGGREGATES |= {"lowest": "MIN", "minimum": "MIN"}
COMPARISONS = {"above": ">", "over": ">", "greater than": ">", "below": "<", "under": "<", "less than": "<"}
COMPARISONS |= {"of at least": ">=", "of at most": "<="}
EVENTS = ["created", "added", "updated"]

# Each query, with ways to ask for it. `{that}` is a condition in words and `{where}` the same in SQL.
QUERIES = {
    "SELECT * FROM {table}{where};": [
        "{show} all {table}{that}.",
        "{show} the {table}{that}.",
        "Which are the {table}{that}?",
        "Write a SQL query to find {table}{that}.",
    ],
    "SELECT COUNT(*) FROM {table}{where};": [
        "How many {table}{that} are there?",
        "How many {table} do we have{that}?",
        "Count the {table}{that}.",
        "What is the number of {table}{that}?",
    ],
    "SELECT name, {number} FROM {table}{where};": ["{show} the name and {number} of {table}{that}."],
    "SELECT {function}({number}) FROM {table}{where};": [
        "What is the {aggregate} {number} of {table}{that}?",
        "{show} the {aggregate} {number} of all {table}{that}.",
    ],
    "SELECT {category}, COUNT(*) FROM {table} GROUP BY {category};": [
        "How many {table} are there in each {category}?",
        "Count the {table} per {category}.",
        "{show} the number of {table} by {category}.",
    ],
    "SELECT {category}, {function}({number}) FROM {table} GROUP BY {category};": [
        "What is the {aggregate} {number} of {table} per {category}?",
        "{show} the {aggregate} {number} of {table} for each {category}.",
    ],
    "SELECT * FROM {table} ORDER BY {number} DESC LIMIT {few};": [
        "{show} the top {few} {table} by {number}.",
        "Which {few} {table} have the highest {number}?",
    ],
    "SELECT * FROM {table} ORDER BY {number} ASC LIMIT {few};": [
        "{show} the {few} {table} with the lowest {number}."
    ],
}


def question(random: Random) -> tuple[str, str]:
    table = random.choice(TABLES)
    aggregate = random.choice(list(AGGREGATES))
    that, where = _condition(table, random)
    slots = {
        "show": random.choice(["Show", "Show me", "List", "Find", "Get", "Give me"]),
        "table": table.name,
        "number": random.choice(table.numbers),
        "category": random.choice(table.categories),
        "aggregate": aggregate,
        "function": AGGREGATES[aggregate],
        "few": random.choice([3, 5, 10, 20]),
        "that": that,
        "where": where,
    }
    wording, query = random.choice([(way, query) for query, ways in QUERIES.items() for way in ways])
    return wording.format(**slots), query.format(**slots)


def _condition(table: Table, random: Random) -> tuple[str, str]:
    """A filter on the table's rows, in words and in SQL."""
    category, number = random.choice(table.categories), random.choice(table.numbers)
    value, limit = random.choice(CATEGORIES[category]), random.randint(1, 99) * random.choice([1, 10])
    comparison, operator = random.choice(list(COMPARISONS.items()))
    event, year = random.choice(EVENTS), random.randint(2015, 2026)
    places = [f" in {value}", f" from {value}"] if category in ("city", "country") else []
    equals = random.choice(places or [f" with {category} {value}", f" whose {category} is {value}"])
    conditions = [
        ("", ""),
        (equals, f" WHERE {category} = '{value}'"),
        (f" with {number} {comparison} {limit}", f" WHERE {number} {operator} {limit}"),
        (f" {event} in {year}", f" WHERE YEAR({event}_at) = {year}"),
    ]
    return random.choices(conditions, weights=[2, 4, 4, 1])[0]
