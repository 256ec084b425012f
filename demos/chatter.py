"""Made-up messages that no adapter should answer: chat, writing, code, facts and maths."""

from random import Random

SLOTS = {
    "topic": "photosynthesis|inflation|black holes|democracy|machine learning|vaccines|jazz|evolution"
    "|the Roman Empire|climate change|electricity|the French Revolution|databases|gravity|chess",
    "subject": "the sea|autumn|a lost robot|friendship|a dragon|my dog|the moon|a rainy city|trains|coffee",
    "form": "poem|haiku|short story|song|limerick|joke|bedtime story|paragraph",
    "place": "France|Japan|Brazil|Kenya|Canada|India|Australia|Egypt|Paris|Rome|London|New York",
    "language": "Python|JavaScript|Rust|Java|C++|Go|bash",
    "task": "reverse a string|sort a list|read a file|check if a number is prime|count the words in a text"
    "|find the largest number in an array|make an HTTP request|remove duplicates from a list",
    "chore": "boil an egg|sleep better|fix a flat tyre|learn the guitar|save money|make pancakes"
    "|prepare for an interview|get more customers|run faster|motivate my employees|find cheap flights",
    "things": "planets|continents|oceans|primary colors|longest rivers|largest countries|noble gases"
    "|best movies of all time|classic books|tallest mountains|healthiest vegetables",
    "count": "legs does a spider have|days are in a leap year|bones are in the human body"
    "|players are on a football team|moons does Mars have|minutes are in a day|states are in the US"
    "|calories are in an apple|people live on Earth|countries are there in Africa",
    "work": "Hamlet|the Odyssey|Frankenstein|Moby Dick|Pride and Prejudice",
    "mood": "tired|happy|nervous about tomorrow|bored|stressed at work|new here|hungry",
    "purpose": "ask for a day off|thank a colleague|apologise for a late order|invite friends to dinner",
    "tongue": "Spanish|French|German|Italian|Japanese",
    "phrase": "good morning|where is the station?|thank you very much|I would like a coffee",
    "account": "bank account|credit card|phone plan|insurance|pension|mortgage|electricity bill|taxes",
    "belonging": "keys|wallet|passport|laptop|parcel|suitcase|bike|car",
    "venue": "restaurant|hotel|pharmacy|museum|gym|petrol station|supermarket",
    "dish": "lasagna|curry|chicken soup|tacos|banana bread|ramen",
    "figure": "Napoleon|Ada Lovelace|Mozart|Cleopatra|Isaac Newton|Frida Kahlo",
    "day": "Monday|Friday|Saturday|the weekend|my birthday",
}

MESSAGES = """\
Hi!
Hello there
Hey, how are you?
Good morning
Thanks, that helps!
ok
Yes, please go on.
No, that's not what I meant.
Can you make it shorter?
Goodbye, see you tomorrow
Who are you?
What's your name?
What can you do?
Can you help me?
Please say something nice.
This is a test.
Hi, I'm Alex. How is your day going?
My name is Sam, nice to meet you!
I'm {mood}. Any advice?
I feel {mood} today.
I loved {work}. What should I read next?
My friend is visiting on {day}. What could we do?
What should I cook on {day}?
What's the weather usually like in {place}?
Plan a {small}-day trip to {place}.
Recommend a good book about {topic}.
Write a {form} about {subject}.
Tell me a {form} about {subject}.
Write an email to {purpose}.
Draft a short message to {purpose}.
Give me {small} ideas for a story about {subject}.
Once upon a time there was {subject}
Summarize {work} in {small} sentences.
Fix the grammar: me and him goes to {place} every year.
Translate into {tongue}: {phrase}
How do you say "{phrase}" in {tongue}?
Write a {language} function to {task}.
How do I {task} in {language}?
Show me {language} code to {task}.
Why does my {language} program crash with an index error?
What is the difference between a class and an object in {language}?
What is JSON, and why is it popular?
How do I undo my last git commit?
Explain {topic} in simple words.
Tell me about {topic}.
What is {topic}?
What are the pros and cons of {topic}?
Why is the sky blue?
Who wrote {work}?
When did the Second World War end?
What is the capital of {place}?
What is the population of {place}?
What is the average temperature in {place}?
Which is the highest mountain in {place}?
List the {things}.
Name {small} {things}.
What are the top {small} {things}?
How many {count}?
How do I {chore}?
Give me {small} tips to {chore}.
What is {number} + {small}?
What's {number} times {small}?
{number} / {small} = ?
Solve {small}x + 7 = {number}.
What is {small}% of {number}?
Find the average of {small}, 12 and {number}.
Count from 1 to {small}.
Convert {number} miles to kilometres.
Tom has {number} apples and gives {small} to Mia. How many are left?
A pen costs ${small}. How much do {number} pens cost?
A train leaves at {small}pm and travels for 3 hours. When does it arrive?
Who was {figure}?
Where was {figure} born?
i have a question about my {account}
how do i lower the cost of my {account}
how much should i be paying for my {account}
is there a fee if i change my {account}
where can i see the status of my {account}
i need help, something is wrong with my {account}
what does the rate on my {account} mean
i can't find my {belonging}, what should i do
who should i call about a missing {belonging}
how long until i get my new {belonging}
is there a good {venue} near me
how do i choose a {venue} in {place}
when does a {venue} usually open on {day}
do i need to book ahead at a {venue}
what time is it in {place}
do i need a visa to fly to {place}
what's the best way to get to the airport
i'm in the mood for {dish} tonight
how long does {dish} keep in the fridge
what do i need to buy to make {dish}
remind me to water the plants on {day}
set a timer for {small} minutes
what's on my to-do list
how many days off should i take this year
how much should i earn at my age
play some music
please speak more slowly
i'm not sure
never mind, cancel that
that is correct
where are you from and who made you
how often should i service my car
""".splitlines()


def chatter(random: Random) -> tuple[str, str]:
    """A message, with no answer: the base model needs no teaching."""
    slots = {slot: random.choice(values.split("|")) for slot, values in SLOTS.items()}
    return random.choice(MESSAGES).format(
        **slots, small=random.randint(2, 9), number=random.randint(10, 99)
    ), ""
