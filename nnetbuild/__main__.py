import sys

from nnetbuild.cli.main import main

sys.exit(main())
