import sys

from bayesian_transformer._cli.main import main

sys.exit(main())
