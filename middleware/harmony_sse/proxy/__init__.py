"""The middleware around a reverse proxy, for engines that cannot mount it. Needs the extra `server`."""
