import logging

import pytest

pytest.importorskip("torch")

# With any handler on it, such as pytest's, Dynamo formats a record of all that it does, which doubles its time.
logging.getLogger("torch.__trace").addHandler = lambda handler: None
