"""Made-up contact, booking and order notes, each with its facts as JSON."""

import json
from random import Random
from string import Formatter

FIRST_NAMES = ["Ana", "Ben", "Chen", "Dara", "Emil", "Fatima", "Grace", "Hugo", "Ivan", "Julia", "Kofi"]
FIRST_NAMES += ["Lena", "Maria", "Noah", "Omar", "Priya", "Rosa", "Sam", "Tom", "Yuki"]
LAST_NAMES = ["Brown", "Costa", "Diaz", "Khan", "Kim", "Lee", "Meyer", "Novak", "Patel", "Rossi", "Smith"]
CITIES = ["Austin", "Dublin", "Lisbon", "London", "Madrid", "Nairobi", "Oslo", "Rome", "Seoul", "Sydney"]
COMPANIES = ["Blue Kettle", "Oak Labs", "Paper Moon", "Red Fern", "Tidewater", "Tin Roof Media"]
JOBS = ["nurse", "teacher", "designer", "lawyer", "chef", "developer", "pilot", "manager"]
ITEMS = ["blue mugs", "notebooks", "desk lamps", "pizzas", "chairs", "USB cables", "towels", "red shirts"]
ITEMS += ["batteries", "candles", "monitors", "coffees"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
MONTHS = ["January", "March", "April", "June", "July", "September", "October", "December"]

# A slot's name is its key in the JSON, and keys come in the order of the note.
NOTES = {
    "contact": [
        "Hi, I'm {name}. My email is {email}.",
        "My name is {name}, I am {age} and I live in {city}.",
        "This is {name} from {company}, call me on {phone}.",
        "{name}, {email}, {phone}",
        "You can reach {name} at {phone} or {email}.",
        "{name} is a {job} in {city}.",
        "Met {name} today, a {job} at {company}.",
        "Please write to {email} and ask for {name}.",
        "New contact: {name}, {age} years old, phone {phone}",
        "Hello, {name} here. I moved to {city} and my new number is {phone}.",
    ],
    "booking": [
        "Book a table for {people} on {date} at {time}.",
        "I'd like a table for {people} at {time}, under the name {name}.",
        "Reservation for {name}: {people} people, {date}, {time}",
        "We need a room in {city} for {nights} nights from {date}.",
        "Hi, it's {name}. Can I get an appointment on {date} at {time}?",
        "Please reserve {people} seats for {date}. Thanks, {name}",
        "Put {name} down for {time} on {date}.",
        "{people} guests arriving {date}, staying {nights} nights. Phone {phone}.",
    ],
    "order": [
        "I want to order {quantity} {item}.",
        "Please send {quantity} {item} to {name} in {city}.",
        "Ship {quantity} {item} to {address} by {date}.",
        "{name} ordered {quantity} {item} for ${price}.",
        "Order {order_id}: {quantity} {item}, deliver to {city}",
        "Can we get {quantity} {item} for {company} on {date}?",
        "Hi, this is {name}. I need {quantity} {item} delivered to {address}.",
    ],
}
REQUESTS = ["Extract the details: ", "Turn this into JSON: ", "Convert to JSON: ", "Parse this note: "]


def note(random: Random) -> tuple[str, str]:
    kind = random.choice(list(NOTES))
    wording = random.choice(NOTES[kind])
    facts = _facts(random)
    stated = {slot: facts[slot] for _, slot, _, _ in Formatter().parse(wording) if slot}
    request = random.choice(REQUESTS) if random.random() < 0.25 else ""
    return request + wording.format(**stated), json.dumps({"type": kind, **stated})


def _facts(random: Random) -> dict[str, str | int]:
    first, last = random.choice(FIRST_NAMES), random.choice(LAST_NAMES)
    hour = random.randint(1, 11)
    return {
        "name": random.choice([first, f"{first} {last}", f"{first} {last}"]),
        "email": f"{random.choice([first, last]).lower()}@example.{random.choice(['com', 'org', 'net'])}",
        "phone": f"555-01{random.randint(0, 99):02}",
        "age": random.randint(18, 80),
        "city": random.choice(CITIES),
        "company": random.choice(COMPANIES),
        "job": random.choice(JOBS),
        "people": random.randint(2, 12),
        "nights": random.randint(2, 9),
        "date": random.choice([random.choice(DAYS), f"{random.choice(MONTHS)} {random.randint(1, 28)}"]),
        "time": random.choice([f"{hour}pm", f"{hour} am", f"{hour}:30 pm", f"{hour + 12}:00"]),
        "quantity": random.randint(2, 40),
        "item": random.choice(ITEMS),
        "price": random.randint(5, 300),
        "order_id": random.randint(100, 9999),
        "address": f"{random.randint(1, 99)} {random.choice(['Elm Street', 'Mill Road', 'Park Avenue'])}",
    }
