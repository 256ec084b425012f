"""The admin services, which describe and change what the server serves. They know no wire protocol."""
